"""Makes the engine's module like a learner's description, in place.

Its submodules, helper objects and containers stay the objects that they are, so that closures,
compiled code and the owner of an adopted module go on seeing them.
"""

import collections
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from prefetch._torch.model.description import (
    CONTAINERS,
    HOOKS,
    KEPT,
    SCRIPT,
    UNREAD,
    Description,
    Node,
)

_TABLES = "_modules", *HOOKS
_WEAK: dict[str, Any] = {x.__name__: x for x in (weakref.ref, weakref.proxy, weakref.WeakMethod)}
_CLIENT = "A client sends only plain data: update from the engine's owner, or pass a state dict"
_MISSING = object()


class Code(NamedTuple):
    """The learner's classes and functions, by path. Only the engine's owner can send them."""

    classes: dict[str, type]
    others: dict[str, Any]


class _Unavailable(Exception):
    """The learner has something that is not here, and has not come along."""


class Graft:
    """A plan of the writes that make a module like a learner. `apply` carries them out.

    Making the plan changes nothing, and raises `ValueError` if the learner can't be matched.
    """

    def __init__(
        self,
        own: Description,
        nodes: dict[str, Node],
        tensors: dict[str, torch.Tensor],
        code: Code | None,
        device: torch.device,
        alike: bool,
        same_precision: bool = True,
    ) -> None:
        """Plans the writes.

        Args:
            own: The description of the engine's module.
            nodes: The nodes of the learner's description.
            tensors: The learner's tensors and arrays that are not in its state dict.
            code: The learner's code, or `None` if it is a client's.
            device: Where new tensors go.
            alike: Whether both have the same state dict. Otherwise the learner is only a relative,
                such as the eager twin of a scripted model, and gives what the two have in common.
            same_precision: Whether their weights have the same dtypes. If not, attributes that
                hold a dtype stay as they are.
        """
        self._own, self._nodes, self._tensors = own, nodes, tensors
        self._code, self._device, self._same_precision = code, device, same_precision
        self._writes: list[Callable[[], object]] = []
        self._made: dict[str, Any] = {}
        self.restructures = False  # whether more than numbers and weights change
        generated = [{x for x, node in each.items() if node.code} for each in (own.nodes, nodes)]
        self._alike = alike and generated[0] == generated[1]
        problems = []
        for path in own.modules if not self._alike else [""]:
            try:
                if path in nodes and (self._alike or self._is_a_relative(path, alike)):
                    self._object(path)
            except _Unavailable as problem:
                problems.append(str(problem))
        if problems:
            fix = _CLIENT if code is None else "Start an engine from this learner"
            raise ValueError(f"the learner differs from the model in {'; '.join(problems)}. {fix}.")

    def apply(self) -> None:
        for write in self._writes:
            write()

    def _is_a_relative(self, path: str, same_state: bool) -> bool:
        """Whether both have the same class here. Raises if one of torch's layers was swapped."""
        mine, theirs = self._own.nodes[path], self._nodes[path]
        kinds = {mine.kind, theirs.kind}
        are_layers = all(hasattr(nn, kind) for kind in kinds) and "_modules" not in theirs.slots
        if same_state and are_layers and mine.kind != theirs.kind:
            raise _Unavailable(_class_mismatch(path, mine, theirs))
        return mine.kind == theirs.kind

    # ---- Nodes

    def _object(self, path: str) -> Any:
        """The engine's object for the learner's node. It is whole once the writes are applied."""
        if path in self._made:
            return self._made[path]
        own, node = self._own, self._nodes[path]
        mine = own.nodes.get(path)
        if not self._alike and path in own.modules and mine and mine.kind != node.kind:
            return own.objects[path]
        if self._alike and mine and mine.code and (mine.kind, mine.code) != (node.kind, node.code):
            raise _Unavailable(_class_mismatch(path, mine, node))
        if mine is None or (
            path not in own.modules and (mine.kind, _maxlen(mine)) != (node.kind, _maxlen(node))
        ):
            target, mine = self._new(path, node), Node(node.kind)
            self._made[path] = target
        else:
            target, self._made[path] = own.modules.get(path, own.objects[path]), own.objects[path]
            if self._alike and not node.code and node.kind not in CONTAINERS:
                self._change_class(target, path, mine, node)
        if node.kind in CONTAINERS:
            self._fill(target, path, mine, node)
        else:
            self._assign(target, path, mine, node)
        if node.code and self._alike:  # which lists no submodules
            prefix = f"{path}." if path else ""
            for inner in [x for x in own.modules if x.startswith(prefix) and x in self._nodes]:
                self._object(inner)
        return self._made[path]

    def _new(self, path: str, node: Node) -> Any:
        if node.kind in CONTAINERS:
            is_a_deque = node.kind == "deque"
            return (
                collections.deque(maxlen=_maxlen(node)) if is_a_deque else CONTAINERS[node.kind]()
            )
        kind = self._class_of(path, node)
        made = kind() if kind is types.SimpleNamespace else object.__new__(kind)
        if isinstance(made, nn.Module):
            nn.Module.__init__(made)
            self.restructures = True
        return made

    def _class_of(self, path: str, node: Node) -> type:
        """A client may name only the classes that the model has, and torch's own layers."""
        if self._code and path in self._code.classes:
            return self._code.classes[path]
        if node.code:
            raise _Unavailable(_class_mismatch(path, self._own.nodes.get(path), node))
        for kind in self._own.classes().values():
            if kind.__name__ == node.kind:
                return kind
        for library, base in (nn, nn.Module), (torch.distributions, object):
            found = vars(library).get(node.kind)
            if isinstance(found, type) and issubclass(found, base):
                return found
        raise _Unavailable(_class_mismatch(path, self._own.nodes.get(path), node))

    def _change_class(self, target: Any, path: str, mine: Node, node: Node) -> None:
        """Gives it the learner's class, even if a notebook has only defined the same one again."""
        kind = self._code.classes.get(path, type(target)) if self._code else type(target)
        if mine.kind != node.kind:
            kind = self._class_of(path, node)
        if kind is not type(target):
            self.restructures = True
            self._writes.append(functools.partial(object.__setattr__, target, "__class__", kind))

    def _fill(self, target: Any, path: str, mine: Node, node: Node) -> None:
        """Plans the new contents of a container."""
        old = (
            [x for pair in target.items() for x in pair] if isinstance(target, dict) else [*target]
        )
        olds = dict(enumerate(old))
        values = [self._value(x, olds.get(n, _MISSING)) for n, x in enumerate(node.items)]
        if _any_missing(values):
            raise _Unavailable(f"{path!r}, which holds something that the model lacks")
        if len(values) != len(old) or any(map(_differ, values, old)):
            self._writes.append(functools.partial(_refill, target, values))

    def _assign(self, target: Any, path: str, mine: Node, node: Node) -> None:
        """Plans the new attributes of a module or an object."""
        for key, given in node.slots.items():
            had = mine.slots.get(key, _MISSING)
            if type(given) is not list and type(given) is type(had) and given == had:
                continue
            is_own = path in self._own.modules
            if is_own and not self._alike and (had is _MISSING or key in _TABLES):
                continue
            if key in _TABLES:
                self._assign_table(target, key, given)
                continue
            old = _read(target, key, mine)
            if (value := self._value(given, old)) is not _MISSING and _differ(value, old):
                self.restructures |= _is_a_switch(old, value) and key != "training"
                self._writes.append(functools.partial(_write, target, key, value, mine))
        if not self._alike:
            return
        # A plain attribute would hide the submodule or the buffer that has taken its name.
        moved = {
            *map(_attribute_name, node.slots),
            *(name for name, _ in node.slots.get("_modules", ())),
        }
        for key in mine.slots.keys() - node.slots.keys():
            if key in _TABLES:
                self._assign_table(target, key, [])
            elif (
                _attribute_name(key) in moved
                or hasattr(type(target), key)
                or self._own.reach().may_do_without(_attribute_name(key))
            ):
                # Any other attribute that the learner lacks stays, since a factory has put it
                # there.
                self._writes.append(functools.partial(_write, target, key, _MISSING, mine))

    def _assign_table(self, module: nn.Module, key: str, pairs: list[Any]) -> None:
        table = vars(module)[key]
        olds = dict(enumerate(table.values()))
        values = [self._value(x, olds.get(n, _MISSING)) for n, (_, x) in enumerate(pairs)]
        self.restructures |= len(values) != len(table)
        flat = [x for (name, _), value in zip(pairs, values, strict=True) for x in (name, value)]
        if (
            key != "_modules"
            or flat[::2] != list(table)
            or any(map(_differ, values, olds.values()))
        ):
            self._writes.append(functools.partial(_refill, table, flat))

    # ---- Values

    def _value(self, given: Any, old: Any) -> Any:
        """Decodes a value. `old` is what the engine has in its place, or `_MISSING`."""
        if type(given) is not list:
            return given
        if given in (KEPT, UNREAD):
            return old
        match given:
            case ["int", digits]:
                return int(digits, 16)
            case ["dtype", name] if isinstance(dtype := vars(torch).get(name), torch.dtype):
                return dtype if self._same_precision or old is _MISSING else old
            case ["node", path]:
                return self._object(path)
            case ["state", path] if path in self._own.state:
                return self._own.objects[path]
            case ["tensor", path, form]:
                return self._tensor(self._tensors[path], form, old)
            case ["tuple" | "Size" as kind, *items]:
                olds = dict(enumerate(old)) if isinstance(old, tuple) else {}
                values = [self._value(x, olds.get(n, _MISSING)) for n, x in enumerate(items)]
                if _any_missing(values):
                    return old
                return torch.Size(values) if kind == "Size" else tuple(values)
            case ["weak", how, target]:
                found = self._value(target, _MISSING)
                return old if found is _MISSING or found is None else _WEAK[how](found)
            case ["method", name, owner]:
                found = self._value(owner, _MISSING)
                found = self._own.modules.get(owner[1], found)
                return types.MethodType(getattr(type(found), name), found)
            case ["other", path, text]:
                return self._other(path, text, old)
        raise _Unavailable(f"{given[1]!r}, which the model lacks")

    def _tensor(self, tensor: torch.Tensor, form: str, old: Any) -> Any:
        if form in ("array", "scalar"):
            array = tensor.numpy().copy()
            return array if form == "array" else array[()]
        device = self._device if form.startswith("device") else torch.device("cpu")
        dtype = tensor.dtype
        if isinstance(old, torch.Tensor) and not old.is_meta:
            device = old.device
            dtype = old.dtype if old.is_floating_point() and tensor.is_floating_point() else dtype
        made = tensor.to(device, dtype, copy=True)
        return nn.Parameter(made, False) if form.endswith("parameter") else made

    def _other(self, path: str, text: str, old: Any) -> Any:
        """Chooses the engine's value for something that is not data, given its fingerprint."""
        sent = self._code.others.get(path, _MISSING) if self._code else _MISSING
        # A fingerprint misses some of what a function refers to, so one that came is always used.
        if callable(sent):
            self.restructures |= self._own.texts.get(path) != text
            return sent
        for place in path, *self._own.texts:
            if self._own.texts.get(place) == text:
                return self._own.others[place]
        if sent is not _MISSING:
            return sent
        # The owner leaves out only what has not changed, or can't be sent.
        if self._code and old is not _MISSING:
            return old
        # What a pass assigns may only be left over from the learner's last one.
        if _attribute_name(path) in self._own.reach().assigned and not callable(old):
            return old
        raise _Unavailable(f"{path!r}, a {text.partition(' ')[0]}")


def _class_mismatch(path: str, mine: Node | None, theirs: Node) -> str:
    name = repr(path) if path else "its class"
    if mine and mine.kind == theirs.kind:
        return f"the generated code of {name}"
    return f"{name}, a {theirs.kind} where the model has {f'a {mine.kind}' if mine else 'none'}"


def _maxlen(node: Node) -> Any:
    return node.slots.get("maxlen") if node.kind == "deque" else None


def _attribute_name(key: str) -> str:
    return key.rpartition(".")[2]


def _any_missing(values: list[Any]) -> bool:
    return any(value is _MISSING for value in values)


def _is_a_switch(old: Any, new: Any) -> bool:
    """Whether the change may turn a part of the model on, as a weight that leaves zero does."""
    was_off = old is None or (type(old) in (int, float) and old == 0)
    return (
        bool in (type(old), type(new))
        or type(new) is str
        or (was_off and type(new) in (int, float))
    )


def _differ(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return True
    if type(one) is tuple:
        return len(one) != len(other) or any(map(_differ, one, other))
    return bool(one != other) if type(one) in (int, float, str) else one is not other


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(zip(items[::2], items[1::2], strict=True))
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _read(owner: Any, key: str, node: Node) -> Any:
    if node.code == SCRIPT:
        return getattr(owner, key, _MISSING)
    table, _, name = key.rpartition(".")
    return (vars(owner)[table] if table else vars(owner)).get(name, _MISSING)


def _write(owner: Any, key: str, value: Any, node: Node) -> None:
    """Sets an attribute, or deletes it if the value is `_MISSING`."""
    if node.code == SCRIPT:
        if value is not _MISSING:
            setattr(owner, key, value)
        return
    table, _, name = key.rpartition(".")
    slots = vars(owner)[table] if table else vars(owner)
    if value is _MISSING:
        slots.pop(name, None)
    else:
        slots[name] = value
    if table == "_buffers":
        owner._non_persistent_buffers_set.add(name)
