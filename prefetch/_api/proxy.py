"""What stands in for a model."""

from typing import Any, Self

from msgspec.structs import replace

from prefetch._data.decode import arrays_of, present, result_of
from prefetch._data.messages import Request
from prefetch._data.tree import CONSTANTS, Args
from prefetch._system.process import refuse_to_block, this_thread


class Proxy:
    """Its calls, and those of its attributes, run on the engine. Made by `Handle.proxy`."""

    _base: Any  # a `Handle`, whose module imports this one
    _batched: bool
    _path: str
    _handle: Any

    def __init__(self, handle: Any, batched: bool, path: str = "") -> None:
        """`path` is a method's name, or its start."""
        is_method = path in handle._info.methods
        called = handle.method(path) if is_method else None if path else handle
        vars(self).update(_base=handle, _batched=batched, _path=path, _handle=called)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        handle = self._handle or self._base.method(self._path)
        binding = handle._binding or handle._connect()
        alone = len(args) == 1 and not kwargs
        alone = alone and (type(args[0]) is str or type(args[0]) not in CONSTANTS)
        message, form = binding.request_for(
            args[0] if alone else Args(args, kwargs), self._batched, None
        )
        if isinstance(message, Request):
            if this_thread.inside:
                refuse_to_block()
            if not self._batched:
                message = replace(message, by_proxy=True)
            message = binding.channel.call(message)
        if message.rows and message.rows.layout.has_own_mappings:
            return present(*arrays_of(message, form), form, own_mappings=True)
        return result_of(message, form)

    def eval(self) -> Self:
        """The engine's model is in eval mode already."""
        return self

    def __getattr__(self, name: str) -> Any:
        path, known = f"{self._path}.{name}".lstrip("."), self._base._info.methods
        if not any(f"{method}.".startswith(f"{path}.") for method in known):
            raise AttributeError(
                f"a proxy has no {path!r}: it can call only the model and the engine's methods=, "
                f"which are {list(known)}"
            )
        return vars(self).setdefault(name, Proxy(self._base, self._batched, path))

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(
            f"setting {name!r} on a proxy would not reach the model; set it on your own module, "
            "and pass that to update()"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Proxy, (self._base, self._batched, self._path)

    def __repr__(self) -> str:
        return f"<prefetch proxy for {self._path or 'the model'} of {self._base!r}>"
