"""The engine's own copy of a module, in which closures, hooks and weak references lead to the copy.

`deepcopy` does most of the work. It shares functions and weak references with the original, though,
so `Redirection` then rebuilds those that lead back to it.
"""

import contextlib
import copy
import functools
import types
import weakref
from collections.abc import Callable, Iterable, MutableMapping, MutableSequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from prefetch._data.weights import module_of
from prefetch._system import compat
from prefetch._torch.model import references
from prefetch._torch.model.references import Names, ReferenceFinder, cells_of

_FIXED = tuple, functools.partial, types.MethodType  # copied, but not to be changed in place
_FIXES = "copy=False adopts it, and factory= builds it where it runs"
# The live containers put these before `list` and `dict`, in an order that the type stubs forbid.
_Sequence: Any = MutableSequence
_Mapping: Any = MutableMapping


class ModelCopy:
    """Keep it for as long as its model, since weak references may lead to what only it holds."""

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

    def refresh(self) -> None:
        """Takes over the program's changes to those containers that can't be shown live."""
        for snapshot in self._redirection.snapshots:
            snapshot.refresh()


class Redirection:
    """Makes what leads to a module's parts lead to their twins in the copy, where that can be done.

    Whatever still leads to the original is caught when a pass reads it: see `watch.py`.
    """

    def __init__(self, pairs: Iterable[tuple[Any, Any]], memo: dict[int, Any]) -> None:
        """Takes each part with its twin, and the memo of `deepcopy`, whose copies it mends in
        place.
        """
        self.snapshots: list[Snapshot] = []
        self._pairs = [(x, twin) for x, twin in pairs if x is not twin]
        self._kept = memo.pop(id(memo), None)  # the originals, so that their ids are not reused
        self._made = memo | {id(x): twin for x, twin in self._pairs}
        new = {id(x): x for x in self._made.values() if not issubclass(type(x), _FIXED)}
        self._finder = ReferenceFinder([x for x, _ in self._pairs], lambda value: id(value) in new)
        for value in memo.values():
            if id(value) in new:
                self._mend(value)

    def finish(self) -> list[weakref.ref[torch.Tensor]]:
        """Lets go of the originals. Returns their tensors, which no pass may read."""
        tensors = [weakref.ref(x) for x, _ in self._pairs if isinstance(x, torch.Tensor)]
        del self._pairs, self._kept, self._finder
        return tensors

    def _mend(self, value: Any) -> None:
        slots = vars(value) if references.has_attributes(value) and not _is_dict(value) else value
        if _is_dict(slots) or type(slots) is list:
            for key, item in list(slots.items() if _is_dict(slots) else enumerate(slots)):
                if (mended := self.of(item)) is not item:
                    slots[key] = mended

    def of(self, value: Any) -> Any:
        """Returns the value redirected, or else as it is, if it can't be rebuilt."""
        with contextlib.suppress(Exception):
            return self._rebuilt(value, frozenset())
        return value

    def _rebuilt(self, value: Any, names: Names) -> Any:
        """Only the way to the module is new. All else that the value holds stays shared."""
        if type(value) in (int, float, bool, str) or not self._finder.leads_to_module(value, names):
            return value
        if id(value) not in self._made:
            try:
                self._made[id(value)] = self._new(value, references.names_through(value, names))
            except Exception:
                self._made.pop(id(value), None)
                raise
            self._made[-id(value)] = value  # so that its id is not reused
        return self._made[id(value)]

    def _new(self, value: Any, names: Names) -> Any:
        kind, rebuilt = type(value), functools.partial(self._rebuilt, names=names)
        if kind is types.FunctionType:
            return self._function(value, names)
        if references.wrapped_by(value):
            made = references.rewrapped(value, rebuilt)
            if kind is functools.partial:
                vars(made).update(rebuilt(vars(value)))
            return made
        if issubclass(kind, tuple):
            return tuple.__new__(kind, map(rebuilt, value))
        if kind in (list, dict, LiveList, LiveDict):
            return _live_view(value, rebuilt, self._made)
        if kind is frozenset:
            return kind(map(rebuilt, value))
        if kind is set or _is_dict(value):
            made = self._made[id(value)] = copy.copy(value)
            self.snapshots.append(Snapshot(value, made, rebuilt))
            return made
        return self._view(value, names)

    def _function(self, function: Any, names: Names) -> Any:
        rebuilt = functools.partial(self._rebuilt, names=names)
        leads = functools.partial(self._finder.leads_to_module, names=names)
        if compiled := compat.compiled_parts(function):
            decorator, original = compiled
            return decorator(rebuilt(original))
        cells = {name: types.CellType() for name, x in cells_of(function).items() if leads(x)}
        named = {name: x for name, x in references.globals_of(function).items() if leads(x)}
        if named and references.globals_in(function.__code__, "STORE_GLOBAL"):
            raise TypeError("it would write to its own globals, and not to the program's")
        scope = Globals(function.__globals__) if named else function.__globals__
        made = copy_function(function, rebuilt, self._made, cells=cells, scope=scope, named=named)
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
    """Globals for a copied function. Any name that it lacks is read from the real ones."""

    def __init__(self, scope: dict[str, Any]) -> None:
        super().__init__({key: scope[key] for key in scope.copy() if key.startswith("__")})
        self._scope = scope

    def __missing__(self, name: str) -> Any:
        return self._scope[name]


def copy_function(
    function: Any,
    convert: Callable[[Any], Any],
    memo: dict[int, Any],
    *,
    cells: dict[str, types.CellType],
    scope: dict[str, Any],
    named: dict[str, Any],
) -> types.FunctionType:
    """Returns a function with the same code, whose defaults have been through `convert`.

    The copy enters `memo` first, since what a function holds may lead back to it.

    Args:
        cells: New cells by variable, which get converted values. Other variables stay shared.
        scope: The copy's globals.
        named: The globals that are converted, and put into `scope`.
    """
    code, values = function.__code__, cells_of(function)
    old_cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    closure = tuple(cells.get(name, cell) for name, cell in old_cells) or None
    made = memo[id(function)] = types.FunctionType(code, scope, function.__name__, closure=closure)
    made.__defaults__ = convert(function.__defaults__)
    made.__kwdefaults__ = convert(function.__kwdefaults__)
    for name, cell in cells.items():
        cell.cell_contents = convert(values[name])
    scope.update({name: convert(value) for name, value in named.items()})
    return made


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


class Snapshot:
    """Keeps the copy of a set, or of a subclass of `dict`, like its source, with twins in place.

    Such a class has behaviour of its own, which a `Live` container would lose. So the copy is a
    real instance, and follows its source at each update.
    """

    def __init__(self, source: Any, made: Any, convert: Callable[[Any], Any]) -> None:
        self._source, self._made = source, made
        values = source.values() if _is_dict(source) else source
        # Each value is kept beside its twin, so that its id is not reused.
        self._twins = {id(x): (x, twin) for x in values if (twin := convert(x)) is not x}
        self.refresh()

    def _shown(self, value: Any) -> Any:
        return self._twins[id(value)][1] if id(value) in self._twins else value

    def _entries(self, table: Any) -> dict[Any, Any]:
        return {key: self._shown(value) for key, value in list(table.items())}

    def refresh(self) -> None:
        source, made = self._source, self._made
        made.clear()
        if _is_dict(source):
            made.update(self._entries(source))
        else:
            made.update(map(self._shown, list(source)))
        if references.has_attributes(source):
            vars(made).update(self._entries(vars(source)))


class Live:
    """A list or dict that shows another's present contents, with some values replaced by twins.

    A config or a pool of opponents that also holds the module goes on changing after the copy was
    made, and the copy must see that. Code in C bypasses these methods, and reads the contents as
    they were.
    """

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


def _live_view(source: Any, convert: Callable[[Any], Any], memo: dict[int, Any]) -> Any:
    live: Any = LiveDict() if _is_dict(source) else LiveList()
    live._source, live._twins = source, {}
    memo[id(source)] = live  # first, since its values may lead back to it
    pairs = [(x, convert(x)) for x in (source.values() if _is_dict(source) else source)]
    live._twins = {id(value): (value, twin) for value, twin in pairs if twin is not value}
    if _is_dict(source):
        dict.update(live, list(live.items()))
    else:
        list.extend(live, list(map(live._shown, source)))
    return live
