"""Observes a pass, which mostly runs on a scratch copy.

`Watch` looks at each of torch's operators. It sees whether the pass draws random numbers or reads
the learner's memory, and what it computes from its own input or from an earlier pass's. It makes
each draw a constant, so that two passes can be compared, and afterwards undoes any write to shared
tensors. `GeneratorWatch` sees draws from NumPy's and Python's generators, which bypass torch.
`Footprint` changes nothing, so it can watch the model itself.
"""

import contextlib
import functools
import pickle
import random
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
import torch

from prefetch._system import compat
from prefetch._torch.model.program import package_of
from prefetch._torch.tensors import memory_of

# A loop that draws until it likes the outcome would never end on a constant.
_MOST_CONSTANT_DRAWS = 256
_MOST_CHOICES = 2
# Operators by name: those that choose a place, that draw whole numbers, that replace all of a
# tensor's values, and that replace those at some indices.
_CHOOSERS = frozenset(["argmax", "argmin", "topk", "max"])
_COUNTS = frozenset(["bernoulli", "bernoulli_", "poisson", "binomial", "geometric_"])
_OVERWRITERS = frozenset(["copy_", "fill_", "zero_", "normal_", "uniform_"])
_SCATTERERS = frozenset(["index_put_", "index_copy_"])
_HALVES = torch.float16, torch.bfloat16


Tensors = list[torch.Tensor]
Storages = weakref.WeakSet[torch.UntypedStorage]
Span = tuple[int, int]  # of a storage's bytes, from a tensor's first to its last
GENERATORS = np.random.Generator, np.random.RandomState, random.Random
_GLOBAL_GENERATORS = np.random.mtrand._rand, random._inst


class _Stop(Exception):
    """Ends a pass before it can use the learner's memory."""


class Watch(compat.ThreadDispatchMode):
    """A context in which every operator of this thread goes through `_observe`."""

    def __init__(self, shared: set[int], foreign: set[int] | None = None) -> None:
        """Both sets hold addresses from `memory_of`.

        Writes to `shared` memory are undone at the end, and any use of `foreign` memory stops the
        pass.
        """
        super().__init__()  # type: ignore[no-untyped-call]
        self._shared, self._foreign = shared - {0}, foreign or set()
        self._saved: dict[object, tuple[torch.Tensor, torch.Tensor]] = {}
        self.written: set[int] = set()  # of the shared memory
        self.from_the_input = Taint()  # of any pass so far
        self.from_earlier_inputs = Taint()  # of the passes before this one
        self.reads_earlier_inputs = False
        # Text is no tensor. To follow it, any tensor that is made from Python's or NumPy's values
        # in a pass with text counts as input.
        self.follows_text = self._has_text = False
        self.reads_foreign_memory = self.uses_half_precision = False
        self.draws = 0
        self.draws_on: set[str] = set()  # types of device
        # The tensors that the pass has drawn from or chosen among, such as the logits before an
        # argmax. They show a difference that the choice itself may hide.
        self.choices: list[torch.Tensor] = []
        if compat.is_dynamo_loaded():  # which must not compile this code with the model's
            self._observe = torch.compiler.disable(self._observe)  # type: ignore[method-assign]

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        with torch.inference_mode():  # which may write to any tensor
            for tensor, values in reversed(self._saved.values()):
                tensor.copy_(values)

    def begin_a_pass(self, inputs: list[Any]) -> None:
        self.from_earlier_inputs = self.from_the_input.copy()
        self.from_the_input.add(inputs)
        self._has_text = not all(map(torch.is_tensor, inputs))
        self.draws, self.choices = 0, []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._observe(op, args, kwargs or {})

    def _observe(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not isinstance(op, compat.Operator):
            return op(*args, **kwargs)
        inputs = list(_tensors_in([*args, *kwargs.values()]))
        if self._foreign and not self._foreign.isdisjoint(map(memory_of, inputs)):
            self.reads_foreign_memory = True
            raise _Stop
        self.uses_half_precision |= any(x.dtype in _HALVES for x in inputs)
        name, names, defaults, written, may_draw = _describe_operator(op)
        given = {}
        if written or may_draw:
            given = defaults | dict(zip(names, args, strict=False)) | kwargs
        targets = list(_tensors_in([given.get(each) for each in written]))
        for tensor in targets:
            self._save(tensor)
        draws = may_draw and all(
            given.get(x, 1) for x in ("dropout_p", "dropout", "train", "training")
        )
        if (draws or name in _CHOOSERS) and len(self.choices) < _MOST_CHOICES:
            sources = [
                x for x in inputs if x.is_floating_point() and not any(x is y for y in targets)
            ]
            if sources and not name.endswith("_like"):
                self.choices.append(sources[0].clone())
        output = _draw_from_a_spare(op, args, kwargs, inputs) if draws else op(*args, **kwargs)
        if self.follows_text and self._has_text and name == "lift_fresh":
            self.from_the_input.add([output])
        reads_no_values = op.is_view or name.endswith("_like") or name.startswith("new_")
        if not reads_no_values:
            overwrites = "out" in kwargs or self._overwrites(name, given)
            # An operator may also write to arguments beside its result, as batch norm does to its
            # statistics. It may as well leave those alone, so they count only if there is no
            # result.
            results = [*_tensors_in([output])] or targets
            self._spread_taint(inputs, results, targets if overwrites else [])
        if draws:
            self.draws += 1
            self.draws_on.update(x.device.type for x in _tensors_in([output]))
            if torch.is_tensor(output) and self.draws <= _MOST_CONSTANT_DRAWS:
                output.fill_(_constant(name, output, given))
        return output

    def _overwrites(self, name: str, given: dict[str, Any]) -> bool:
        """Whether the old values go, as in a buffer that each pass fills before it reads it.

        Indices that come from the input, such as of the episodes that have ended, may spare some.
        """
        if name not in _SCATTERERS or given.get("accumulate"):
            return name in _OVERWRITERS
        indices = _tensors_in([given.get("indices"), given.get("index")])
        return not self.from_the_input.overlaps(indices)

    def _spread_taint(self, inputs: Tensors, results: Tensors, overwritten: Tensors) -> None:
        sources = [x for x in inputs if not any(x is each for each in overwritten)]
        self.reads_earlier_inputs |= self.from_earlier_inputs.overlaps(sources)
        for derived in self.from_the_input, self.from_earlier_inputs:
            if derived.overlaps(sources):
                derived.add(results)
            else:
                derived.discard(overwritten)

    def _save(self, tensor: torch.Tensor) -> None:
        if (memory := memory_of(tensor)) in self._shared:
            self.written.add(memory)
            place = tensor.data_ptr(), tensor.shape, tensor.stride()
            if place not in self._saved:
                self._saved[place] = tensor.detach(), tensor.clone()


def _constant(name: str, output: torch.Tensor, given: dict[str, Any]) -> float:
    """The constant that replaces a draw. It is a value that the draw could have given."""
    if name in _COUNTS:
        return 1
    if name == "_sample_dirichlet":
        return 1 / output.shape[-1]
    if name.startswith(("randint", "random", "uniform")):
        return given.get("low") or given.get("from") or 0.5 * (name == "uniform_")
    return 0.5 if output.is_floating_point() else 0


def _draw_from_a_spare(op: Any, args: Any, kwargs: dict[str, Any], inputs: Tensors) -> Any:
    """Runs a drawing operator on a spare generator, so the program's stay where they are.

    A seeded model then draws what it would without the checks. Saving and restoring a generator
    would not do, since other threads would get the same numbers twice.
    """
    device = torch.device(kwargs.get("device") or (inputs[0].device if inputs else "cpu"))
    overload, place = _overload_with_a_generator(op)
    if overload is None or device.type not in ("cpu", "cuda"):
        return op(*args, **kwargs)
    if overload is op and place < len(args):
        return op(*args[:place], _spare(device), *args[place + 1 :], **kwargs)
    return overload(*args, **kwargs | {"generator": _spare(device)})


@functools.cache
def _spare(device: torch.device) -> torch.Generator:
    return torch.Generator(device)


@functools.cache
def _overload_with_a_generator(op: Any) -> tuple[Any, int]:
    """The overload, if any, that takes the same arguments and a generator; and that one's place."""

    def others(overload: Any) -> list[tuple[str, str]]:
        return [
            (x.name, str(x.type)) for x in compat.arguments_of(overload) if x.name != "generator"
        ]

    for name in op.overloadpacket.overloads():
        names = _describe_operator(overload := getattr(op.overloadpacket, name))[1]
        if "generator" in names and others(overload) == others(op):
            return overload, names.index("generator")
    return None, 0


def _tensors_in(values: list[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from (item for item in value if isinstance(item, torch.Tensor))


@functools.cache
def _describe_operator(op: Any) -> tuple[str, list[str], dict[str, Any], list[str], bool]:
    """Its name, its arguments' names and defaults, those that it writes to, and if it may draw."""
    arguments = compat.arguments_of(op)
    return (
        op.overloadpacket.__name__,
        [x.name for x in arguments],
        {x.name: x.default_value for x in arguments},
        [x.name for x in arguments if x.alias_info and x.alias_info.is_write],
        torch.Tag.nondeterministic_seeded in op.tags,
    )


class Footprint(compat.ThreadDispatchMode):
    """Notes the memory on a GPU that one pass uses and has not made, wherever the model keeps that.

    It does not see into compiled code, or an extension that bypasses torch's operators. What those
    make looks like the model's own, but is freed again, so all references here are weak.
    """

    def __init__(self, earlier: "Footprint | None" = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.used, self.written, self._made = (Storages() for _ in range(3))
        self._made_earlier = earlier._made if earlier else Storages()
        self.uses_leftovers = False  # of the `earlier` pass
        if compat.is_dynamo_loaded():  # which must not compile this code with the model's
            self._observe = torch.compiler.disable(self._observe)  # type: ignore[method-assign]

    def leave_out(self, inputs: list[Any]) -> None:
        """Counts the pass's inputs among what it has made."""
        self._made.update(_storages_in(inputs))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._observe(op, args, kwargs or {})

    def _observe(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for storage in _storages_in([*args, *kwargs.values()]):
            if storage not in self._made:
                self.used.add(storage)
                self.uses_leftovers |= storage in self._made_earlier
        if isinstance(op, compat.Operator):
            _, names, _, written, _ = _describe_operator(op)
            given = dict(zip(names, args, strict=False)) | kwargs
            self.written.update(_storages_in([given.get(name) for name in written]))
        output = op(*args, **kwargs)
        self._made.update(x for x in _storages_in([output]) if x not in self.used)
        return output


def _storages_in(values: list[Any]) -> Iterator[torch.UntypedStorage]:
    return (x.untyped_storage() for x in _tensors_in(values) if x.is_cuda and memory_of(x))


class Taint:
    """Tracks which bytes of memory have been computed from some source, such as a pass's input.

    State that a mask multiplies by zero shows in no answer, but it shows here.
    """

    def __init__(self) -> None:
        # The keys are weak references and not addresses, since a freed address is used again.
        self._spans = weakref.WeakKeyDictionary[torch.UntypedStorage, set[Span]]()

    def copy(self) -> "Taint":
        made = Taint()
        made._spans.update({storage: spans.copy() for storage, spans in self._spans.items()})
        return made

    def memory(self) -> set[int]:
        """The addresses, as from `memory_of`, of the storages that have tainted bytes."""
        return {storage.data_ptr() for storage, spans in self._spans.items() if spans}

    def overlaps(self, tensors: Iterable[torch.Tensor]) -> bool:
        for tensor in filter(memory_of, tensors):
            if spans := self._spans.get(tensor.untyped_storage()):
                start, stop = _span_of(tensor)
                if any(first < stop and start < last for first, last in spans):
                    return True
        return False

    def add(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in filter(memory_of, tensors):
            self._spans.setdefault(tensor.untyped_storage(), set()).add(_span_of(tensor))

    def discard(self, tensors: Iterable[torch.Tensor]) -> None:
        """Clears tensors that have been overwritten, but not the rest of their storages."""
        for tensor in filter(memory_of, tensors):
            (start, stop), storage = _span_of(tensor), tensor.untyped_storage()
            spans = self._spans.get(storage, ())
            before = {(first, min(last, start)) for first, last in spans if first < start}
            after = {(max(first, stop), last) for first, last in spans if last > stop}
            self._spans[storage] = before | after


def _span_of(tensor: torch.Tensor) -> Span:
    if tensor.is_nested:  # which has no strides
        return 0, tensor.untyped_storage().nbytes()
    steps = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start, length = int(tensor.storage_offset()), steps + 1 if tensor.numel() else 0
    return start * tensor.itemsize, (start + length) * tensor.itemsize


class GeneratorWatch:
    """Notes each generator that this thread's Python code names, as that code is called.

    Other threads draw from a program's generators too. So one counts only if it has moved, and the
    pass has named it.
    """

    def __init__(self) -> None:
        self._states: dict[Any, bytes] = {}
        self._seen: set[types.CodeType] = set()

    def __enter__(self) -> Self:
        self._profile = sys.getprofile()
        sys.setprofile(self._note)
        return self

    def __exit__(self, *_: object) -> None:
        sys.setprofile(self._profile)

    def have_moved(self) -> bool:
        return any(generator_state(generator) != state for generator, state in self._states.items())

    def _note(self, frame: types.FrameType, event: str, _: object) -> None:
        if event != "call" or frame.f_code in self._seen:
            return
        self._seen.add(frame.f_code)
        if package_of(frame.f_globals.get("__name__")) not in ("torch", "prefetch"):
            for generator in _named_in(frame):
                self._states.setdefault(generator, generator_state(generator))


def _named_in(frame: types.FrameType) -> list[Any]:
    """The generators that the frame's code names, as in `rng`, `utils.rng` or `self.rng`."""
    names = frame.f_code.co_names
    values: list[Any] = list(map(frame.f_globals.get, names))
    # Before Python 3.13, locals that were read are written back afterwards. For a closure, that
    # would undo what another thread has assigned to its variables meanwhile.
    if set(frame.f_code.co_freevars) <= {"__class__"}:
        values += frame.f_locals.values()
    tables = [table for value in values for table in _attributes_of(value)]
    values += [table[name] for table in tables for name in names if name in table]
    # After `from random import choice`, the name is a method of the shared generator.
    values += [getattr(x, "__self__", None) for x in values if type(x).__name__.endswith("method")]
    found = [x for x in values if type(x) in GENERATORS]
    names_a_module = any(x is np.random or x is random for x in values) or "random" in names
    return [*found, *_GLOBAL_GENERATORS] if names_a_module else found


def _attributes_of(value: Any) -> list[Any]:
    """Its tables of attributes. `getattr` would run a property, or import a lazy module."""
    kind = value if issubclass(type(value), type) else type(value)
    tables = list(map(vars, kind.__mro__[:-1]))
    with contextlib.suppress(AttributeError):
        tables.append(object.__getattribute__(value, "__dict__"))
    return tables


def generator_state(generator: Any) -> bytes:
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    return pickle.dumps(generator.getstate())
