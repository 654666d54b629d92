"""The public errors, and `Fault`, which carries one to its caller as plain data."""

import logging
import traceback as tracebacks
import warnings
from typing import Any, Self

import msgspec


class Error(Exception):
    """The base of this library's own errors.

    Built-in errors keep their usual meanings: `TimeoutError` for a time-out, `ValueError` or
    `TypeError` for a bad argument, `PermissionError` for a wrong secret or a forbidden update, and
    `MemoryError` for a call that is too large for the host.
    """

    __module__ = "prefetch"


class InputError(Error):
    """The sample can't be used, for example because it holds text or a ragged list.

    The text says which leaf is at fault, and why. The model has not seen the sample, and other
    calls go on.
    """

    __module__ = "prefetch"


class ModelError(Error):
    """The model raised on this call, or returned something unusable.

    The engine goes on. The original exception may have been raised in another process, so it is
    described and not passed on.

    Attributes:
        kind: The name of the original exception's type, such as "RuntimeError".
        message: Its text.
        traceback: Its formatted traceback, which is also printed with this error.
    """

    __module__ = "prefetch"

    def __init__(self, kind: str, message: str, traceback: str = "") -> None:
        super().__init__(f"the model failed with {kind}: {message}")
        self.kind = kind
        self.message = message
        self.traceback = traceback
        if traceback:
            self.add_note(traceback.rstrip())

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelError, (self.kind, self.message, self.traceback), {"args": self.args}


class ClosedError(Error):
    """The engine, client, stream, frozen handle or session was closed.

    Every later call on it raises this too.
    """

    __module__ = "prefetch"


class BrokenError(Error):
    """The engine can't go on: a fatal CUDA error, its process died, or it was used after a fork.

    Every waiting and later call raises this, with the cause in its text. It is also raised while a
    served engine is out of reach, and for a session or frozen weights that were lost while the
    engine goes on.
    """

    __module__ = "prefetch"


class OverloadedError(Error, TimeoutError):
    """The calls ahead of this one would have made it miss its `timeout`, so the engine refused it.

    The engine goes on. A session's state has not advanced.

    Attributes:
        retry_after: About how many seconds those calls will take.
    """

    __module__ = "prefetch"

    def __init__(self, message: str = "the engine is overloaded", retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class EndOfStream(Error):
    """`get` was called on a stream that has handed out all its results.

    Iterating over a stream just ends, and never raises this.
    """

    __module__ = "prefetch"


class GoneError(ClosedError, BrokenError):
    """A client has no engine, and can't tell whether it was closed or has died, so this is both."""


# The exception for each `Fault.type`, whose names are part of the wire protocol. The last three
# concern one handle or call, and leave the engine running.
_TYPES: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (
        InputError,
        ClosedError,
        BrokenError,
        GoneError,
        ValueError,
        TypeError,
        RuntimeError,
        MemoryError,
        PermissionError,
    )
} | {"Released": ClosedError, "Lost": BrokenError, "Cut": ValueError}


class Fault(msgspec.Struct, frozen=True, array_like=True):
    """An error that can cross threads and processes. Each caller raises an exception of its own."""

    # "ModelError", "OverloadedError" or a key of `_TYPES`. Any other is raised as a `RuntimeError`.
    type: str
    message: str
    kind: str = ""  # this and the traceback are those of a `ModelError`
    traceback: str = ""
    retry_after: float = 0.0  # that of an `OverloadedError`

    @classmethod
    def closed(cls, what: str = "engine") -> Self:
        return cls("ClosedError", f"the {what} was closed")

    @classmethod
    def broken(cls, why: str, cause: BaseException | None = None) -> Self:
        if cause is None:
            return cls("BrokenError", why)
        return cls("BrokenError", f"{why}: {type(cause).__name__}: {_text(cause)}\n{_trace(cause)}")

    @classmethod
    def gone(cls, why: str) -> Self:
        return cls("GoneError", why)

    @classmethod
    def released(cls, what: str) -> Self:
        return cls("Released", f"the {what} was closed, or its maker dropped it or has gone")

    @classmethod
    def lost_session(cls) -> Self:
        return cls("Lost", "the session's state was lost with its replica; start a new session")

    @classmethod
    def overloaded(cls, timeout: float, retry_after: float) -> Self:
        message = f"the engine has too many calls ahead of this one for a timeout of {timeout:g} s"
        return cls("OverloadedError", message, retry_after=retry_after)

    @classmethod
    def of_model(cls, error: BaseException) -> Self:
        return cls("ModelError", _text(error), type(error).__name__, _trace(error))

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """Describes an error of the library's own, or one that the user's arguments caused."""
        if isinstance(error, Refused):
            return cls(*msgspec.structs.astuple(error.fault))
        if isinstance(error, ModelError):
            return cls("ModelError", error.message, error.kind, error.traceback)
        name = next((c.__name__ for c in type(error).__mro__ if c.__name__ in _TYPES), None)
        if name is None:
            return cls("RuntimeError", f"{type(error).__name__}: {_text(error)}\n{_trace(error)}")
        return cls(name, _text(error))

    @classmethod
    def changed_output(cls, old: object, new: object) -> Self:
        message = f"the output changed within one call, from {old} to {new}"
        return cls("ModelError", message, "ValueError")

    @classmethod
    def too_large(cls, what: str) -> Self:
        return cls("MemoryError", f"this call's {what} does not fit in memory; ask for fewer rows")

    @classmethod
    def of_start(cls, error: BaseException, where: str) -> Self:
        """Describes why another process could not start its engine.

        A bad argument keeps its type, as it would in the caller's own process.
        """
        if type(error) in (ValueError, TypeError):
            return cls(type(error).__name__, f"{_text(error)}\n\nIn {where}:\n{_trace(error)}")
        return cls.broken(f"{where} failed to start", error)

    @property
    def ends_engine(self) -> bool:
        """Whether the engine is closed, broken or gone, so that no later call can succeed."""
        return self.type in ("ClosedError", "BrokenError", "GoneError")

    @property
    def ends_handle(self) -> bool:
        """Whether no later call on the same handle or session can succeed."""
        return self.ends_engine or self.type in ("Released", "Lost")

    @property
    def is_refusal(self) -> bool:
        """Whether the engine has refused the call for overload."""
        return self.type == "OverloadedError"

    def exception(self) -> Exception:
        if self.type == "ModelError":
            return ModelError(self.kind, self.message, self.traceback)
        if self.is_refusal:
            return OverloadedError(self.message, self.retry_after)
        return _TYPES.get(self.type, RuntimeError)(self.message)


class Refused(Exception):
    """Raised inside the engine to fail a call with a fault that is not the model's."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault


def warn_from_thread(message: str) -> None:
    """Warns from a thread of the library's.

    Where warnings are errors, there is no caller to raise one in, so the message is logged.
    """
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    except RuntimeWarning:
        logging.getLogger("prefetch").warning(message)


def _text(error: BaseException) -> str:
    try:
        return _sendable(str(error))
    except Exception:
        return "(its __str__ failed)"


def _trace(error: BaseException) -> str:
    return _sendable("".join(tracebacks.format_exception(error)))


def _sendable(text: str, limit: int = 50_000) -> str:
    """Cuts the middle out of a long text, and escapes lone surrogates, which UTF-8 can't hold."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
