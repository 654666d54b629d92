"""One replica's frozen weights. The present ones are the live model's own, until an update."""

import gc
import weakref
from collections.abc import Callable

from prefetch._data.errors import BrokenError, Fault, Refused
from prefetch._data.messages import Freeze, Update
from prefetch._torch.model import Model

_UNCOPIED = "the frozen weights could not be copied before an update, and are lost"
_OVERWRITTEN = (
    "another engine has adopted this module and updated it, so the frozen weights are lost"
)


class FrozenModels:
    def __init__(self, live: Model, load: Callable[[Model, Update], list[str]]) -> None:
        self._live, self._load = live, load
        self._names: dict[bytes, bytes] = {}  # by token
        self._models: dict[bytes, Model | Fault] = {}  # by name

    def model(self, name: bytes) -> Model:
        found = self._models.get(name) or Fault.released("frozen handle")
        if isinstance(found, Fault):
            raise Refused(found)
        return found

    def hold(self, freeze: Freeze, version: int) -> list[str]:
        """Returns warnings."""
        name, live, warnings = freeze.name_at(version), self._live, []
        if name not in self._models:
            if live.module is not None or freeze.update:
                live.updatable()
            if freeze.update:
                warnings = self._load(model := _copy_of(live), freeze.update)
                self._models[name] = model
            elif name == freeze.token:
                self._models[name] = live if live.module is None else _copy_of(live)
            elif name == Freeze(b"").name_at(version):
                self._models[name] = live
        self.model(name)
        self._names[freeze.token] = name
        return warnings

    def part_from_the_live_model(self, in_time: bool) -> list[str]:
        """For an update, which goes ahead whatever happens here. Returns warnings."""
        name = next((name for name, model in self._models.items() if model is self._live), None)
        if name is None:
            return []
        try:
            if in_time:
                self._models[name] = _copy_of(self._live)
                return []
            why = _OVERWRITTEN
        except BrokenError:
            raise
        except Exception as error:
            why = f"{_UNCOPIED}: {error}"
        self._models[name] = Fault("Lost", why)
        return [f"prefetch: {why}"]

    def release(self, tokens: list[bytes]) -> None:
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
