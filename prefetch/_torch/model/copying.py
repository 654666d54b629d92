"""A true copy of a module: closures, hooks and weak references lead to the copy, too.

Lists and dicts that show another's contents as they are now, but for some values.

A config or a pool of opponents that also holds the module goes on changing after the copy. Code
in C reads the contents as they were then.
"""

import contextlib
import copy
import functools
import types
import weakref
from collections.abc import Iterable, MutableMapping, MutableSequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from prefetch._data.weights import module_of
from prefetch._torch.model import references
from prefetch._torch.model.references import Holders, Names

_FIXED = tuple, functools.partial, types.MethodType  # copied, but not to be changed in place
_FIXES = "copy=False adopts it, and factory= builds it where it runs"
# Their methods come before the builtins', in an order that the stubs deny.
_Sequence: Any = MutableSequence
_Mapping: Any = MutableMapping


class Copy:
    """Keep it for as long as its model: weak references may lead to what only it holds."""

    def __init__(self, model: Any, functions: dict[str, Any]) -> None:
        """The model is a module, or a method of one. The functions may lead to it too."""
        memo: dict[int, Any] = {}
        original = module_of(model)
        for owner in original.modules():  # these refuse to be copied, and hold no state
            memo |= {id(x): x for x in vars(owner).values() if type(x) is torch.jit.ScriptFunction}
        ddps = [x for x in original.modules() if type(x) is nn.parallel.DistributedDataParallel]
        memo |= {id(ddp): object.__new__(nn.DataParallel) for ddp in ddps}
        states = list(map(references.without_its_process_group, ddps))
        try:
            for ddp, state in zip(ddps, deep_copy(states, memo), strict=True):
                vars(memo[id(ddp)]).update(state)
            copied = deep_copy(model, memo)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise TypeError(f"the model can't be copied ({error}); {_FIXES}") from error
        if (module := module_of(copied)) is original:
            raise TypeError(f"the model's __deepcopy__ returns the model itself; {_FIXES}")
        module.zero_grad(set_to_none=True)
        hooks = copy.deepcopy(references.python_hooks(original), memo)
        twins = dict(references.parts_of(module))
        pairs = [(x, twins.get(name, x)) for name, x in references.parts_of(original)]
        memo |= {id(x): twin for x, twin in pairs if x is not twin}
        self._redirection = redirection = Redirection(pairs, memo)
        references.add_hooks(module, hooks)
        self.model = redirection.of(copied)
        self.functions = {name: redirection.of(function) for name, function in functions.items()}
        self.originals = redirection.finish()


class Redirection:
    """Makes what leads to a module's parts lead to their twins, where that can be done.

    What still leads to the original is found when a pass reads it: see `watch.py`.
    """

    def __init__(self, pairs: Iterable[tuple[Any, Any]], memo: dict[int, Any]) -> None:
        """`memo` is from `deepcopy`. What that has made is mended in place."""
        self._pairs = [(x, twin) for x, twin in pairs if x is not twin]
        self._kept = memo.pop(id(memo), None)  # the originals, so that their ids stay theirs
        self._made = memo | {id(x): twin for x, twin in self._pairs}
        new = {id(x): x for x in self._made.values() if not issubclass(type(x), _FIXED)}
        self._holders = Holders([x for x, _ in self._pairs], lambda value: id(value) in new)
        for value in memo.values():
            if id(value) in new:
                self._mend(value)

    def finish(self) -> list[weakref.ref[torch.Tensor]]:
        """Lets go of the originals. Returns their tensors, which no pass may read."""
        tensors = [weakref.ref(x) for x, _ in self._pairs if isinstance(x, torch.Tensor)]
        del self._pairs, self._kept, self._holders
        return tensors

    def _mend(self, value: Any) -> None:
        slots = vars(value) if references.has_attributes(value) and not _is_dict(value) else value
        if _is_dict(slots) or type(slots) is list:
            for key, item in list(slots.items() if _is_dict(slots) else enumerate(slots)):
                if (mended := self.of(item)) is not item:
                    slots[key] = mended

    def of(self, value: Any) -> Any:
        with contextlib.suppress(Exception):
            return self._rebuilt(value, frozenset())
        return value

    def _rebuilt(self, value: Any, names: Names) -> Any:
        """Only the way to the module is new. All else that the value holds stays shared."""
        if type(value) in (int, float, bool, str) or not self._holders.holds(value, names):
            return value
        if id(value) not in self._made:
            try:
                self._made[id(value)] = self._new(value, references.names_through(value, names))
            except Exception:
                self._made.pop(id(value), None)
                raise
            self._made[-id(value)] = value  # so that no other gets its id
        return self._made[id(value)]

    def _new(self, value: Any, names: Names) -> Any:
        kind, rebuilt = type(value), functools.partial(self._rebuilt, names=names)
        if kind is types.FunctionType:
            return self._function(value, rebuilt)
        if kind is types.MethodType:
            return kind(rebuilt(value.__func__), rebuilt(value.__self__))
        if kind is types.BuiltinMethodType:
            return getattr(rebuilt(value.__self__), value.__name__)
        if kind is functools.partial:
            made = kind(rebuilt(value.func), *rebuilt(value.args), **rebuilt(value.keywords))
            vars(made).update(rebuilt(vars(value)))
            return made
        if references.is_weak(value):
            return references.weak_like(value)(rebuilt(references.target_of(value)))
        if issubclass(kind, tuple):
            return tuple.__new__(kind, map(rebuilt, value))
        if kind in (list, dict, LiveList, LiveDict):
            made = self._made[id(value)] = over(value)
            fill(made, [(x, rebuilt(x)) for x in (value.values() if _is_dict(value) else value)])
            return made
        if kind in (set, frozenset):
            return kind(map(rebuilt, value))
        if _is_dict(value):
            made = self._made[id(value)] = copy.copy(value)
            made.update({key: rebuilt(item) for key, item in value.items()})
            return made
        return self._view(value, names)

    def _function(self, function: Any, rebuilt: Any) -> Any:
        if compiled := references.compiled_parts(function):
            return compiled[0](rebuilt(compiled[1]))
        code, cells, scope = function.__code__, references.cells_of(function), function.__globals__
        leads = functools.partial(self._holders.holds, names=rebuilt.keywords["names"])
        own = {name: types.CellType() for name, value in cells.items() if leads(value)}
        closure = zip(code.co_freevars, function.__closure__ or (), strict=True)
        named = [name for name, value in references.globals_of(function).items() if leads(value)]
        if named and references.globals_in(code, "STORE_GLOBAL"):
            raise TypeError("it would write to its own globals, and not to the program's")
        made = self._made[id(function)] = types.FunctionType(
            code,
            Globals(scope) if named else scope,
            function.__name__,
            closure=tuple(own.get(name, cell) for name, cell in closure),
        )
        made.__defaults__, made.__kwdefaults__ = map(
            rebuilt, (function.__defaults__, function.__kwdefaults__)
        )
        for name, cell in own.items():
            cell.cell_contents = rebuilt(cells[name])
        made.__globals__.update({name: rebuilt(scope[name]) for name in named})
        vars(made).update(rebuilt(vars(function)))
        return made

    def _view(self, owner: Any, names: Names) -> Any:
        """An object that shares all its attributes with `owner`, but for those that are rebuilt."""
        redirected = dict(vars(type(owner)).get(references.REDIRECTED, {}))
        members = {"__del__": lambda _: None, "__module__": type(owner).__module__}
        members |= {references.REDIRECTED: redirected}
        base = object if type(owner) is types.SimpleNamespace else type(owner)  # can't share a dict
        kind = type(type(owner).__name__, (base,), members)
        view: Any = object.__new__(kind)
        self._made[id(owner)] = view
        object.__setattr__(view, "__dict__", vars(owner))
        for name, value in references.attributes_of(owner, names).items():
            if (made := self._rebuilt(value, names)) is not value:
                redirected[name] = made
                setattr(kind, name, property(lambda _, made=made: made))  # type: ignore[misc]
        return view


class Globals(dict[str, Any]):
    """What it lacks is read from the module's own, as that is at the time."""

    def __init__(self, scope: dict[str, Any]) -> None:
        super().__init__({key: scope[key] for key in scope.copy() if key.startswith("__")})
        self._scope = scope

    def __missing__(self, name: str) -> Any:
        return self._scope[name]


def _is_dict(value: Any) -> bool:
    return issubclass(type(value), dict)


class _CopyingAnyTensor(TorchFunctionMode):
    """`deepcopy` refuses lazy buffers, and the non-leaf tensors that a training step leaves."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__:
            tensor, kind = args[0], type(args[0])
            if nn.parameter.is_lazy(tensor):
                return kind(device=tensor.device, dtype=tensor.dtype)
            if not tensor.is_leaf:
                return tensor.detach().clone()
        return func(*args, **(kwargs or {}))


def deep_copy(value: Any, memo: dict[int, Any]) -> Any:
    with _CopyingAnyTensor():
        return copy.deepcopy(value, memo)


class Live:
    _source: Any
    _twins: dict[int, tuple[Any, Any]]  # by id: a value, and what stands for it

    def _shown(self, value: Any) -> Any:
        return self._twins[id(value)][1] if id(value) in self._twins else value

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return list(map(self._shown, self._source[key]))
        return self._shown(self._source[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        self._source[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._source[key]

    def __len__(self) -> int:
        return len(self._source)


class LiveList(Live, _Sequence, list[Any]):  # type: ignore[misc]
    def insert(self, index: Any, value: Any) -> None:
        self._source.insert(index, value)


class LiveDict(Live, _Mapping, dict[Any, Any]):  # type: ignore[misc]
    def __iter__(self) -> Any:
        return iter(self._source)

    def __contains__(self, key: object) -> bool:
        return key in self._source


def over(source: Any) -> Any:
    """Pass it to `fill` before it is used."""
    live = LiveDict() if isinstance(source, dict) else LiveList()
    live._source, live._twins = source, {}
    return live


def fill(live: Any, twins: Iterable[tuple[Any, Any]]) -> None:
    live._twins = {id(value): (value, twin) for value, twin in twins if twin is not value}
    if isinstance(live, dict):
        dict.update(live, list(live.items()))
    else:
        list.extend(live, list(map(live._shown, live._source)))
