"""One replica's frozen weights. The present ones are the live model's own, until an update."""

import gc
import weakref

from prefetch._data.errors import BrokenError, Fault, Refused
from prefetch._data.messages import Freeze
from prefetch._torch import loading
from prefetch._torch.model import Model

_UNCOPIED = "the frozen weights could not be copied before they changed, and are lost"
_SHARED_STATE = Fault(
    "ValueError",
    "the model keeps state, which two frozen() handles of one version would share; make each with "
    "frozen(module)",
)


class FrozenModels:
    def __init__(self, live: Model) -> None:
        self._live = live
        self._names: dict[bytes, bytes] = {}  # by token
        self._models: dict[bytes, Model | Fault] = {}  # by name
        self._of_the_present: set[bytes] = set()  # the tokens of those that `frozen()` has made
        self.are_apart = False  # the model keeps state, so none may be the live model

    def names(self) -> set[bytes]:
        return set(self._models)

    def model(self, name: bytes) -> Model:
        found = self._models.get(name) or Fault.released("frozen handle")
        if isinstance(found, Fault):
            raise Refused(found)
        return found

    def hold(self, freeze: Freeze, version: int) -> None:
        name, live = freeze.name_at(version), self._live
        if self.are_apart and not freeze.name and name in self._models:
            raise _SHARED_STATE.exception()
        if name not in self._models:
            if freeze.update:
                live.updatable()
                try:
                    loading.load(model := _copy_of(live), freeze.update)
                except BrokenError as error:  # only the new copy is broken
                    raise ValueError(f"the weights can't be loaded: {error.__cause__}") from None
                self._models[name] = model
            elif name == freeze.token:
                self._models[name] = live if live.module is None else _copy_of(live)
            elif name == Freeze.name_of_version(version):
                self._models[name] = _copy_of(live) if self.are_apart else live
        self.model(name)
        self._names[freeze.token] = name
        if not freeze.name:
            self._of_the_present.add(freeze.token)

    def keep_apart(self) -> None:
        """For a model that has turned out to keep state, before its next pass."""
        self.are_apart = True
        self.part_from_the_live_model()
        names = [self._names[token] for token in self._of_the_present]
        self._models |= {name: _SHARED_STATE for name in names if names.count(name) > 1}

    def part_from_the_live_model(self) -> list[str]:
        """For an update, which goes ahead whatever happens here. Returns warnings."""
        name = next((name for name, model in self._models.items() if model is self._live), None)
        if name is None:
            return []
        try:
            self._models[name] = _copy_of(self._live)
            return []
        except BrokenError:
            raise
        except Exception as error:
            why = f"{_UNCOPIED}: {error}"
        self._models[name] = Fault("Lost", why)
        return [f"prefetch: {why}"]

    def release(self, tokens: list[bytes]) -> None:
        self._of_the_present.difference_update(tokens)
        names = {self._names.pop(token) for token in tokens if token in self._names}
        freed = [self._models.pop(name) for name in names.difference(self._names.values())]
        modules = [
            weakref.ref(x.module) for x in freed if isinstance(x, Model) and x is not self._live
        ]
        del freed
        if any(module() is not None for module in modules):  # it refers to itself
            gc.collect()


def _copy_of(model: Model) -> Model:
    try:
        return model.copied()
    except TypeError as error:  # whose advice is for the start of an engine
        why = error.__cause__ or error
        raise TypeError(f"frozen() needs a model that copy.deepcopy takes: {why}") from None
