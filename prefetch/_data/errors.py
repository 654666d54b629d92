"""The public errors, and `Fault`, their form as plain data."""

import logging
import traceback as tracebacks
import warnings
from typing import Any, Self

import msgspec


class Error(Exception):
    """The base of this library's errors."""

    __module__ = "prefetch"


class InputError(Error):
    """The sample can't be used. The text says which leaf, and why."""

    __module__ = "prefetch"


class ModelError(Error):
    """The model raised on this call, or returned something unusable.

    `kind` is the original type's name, `message` its text and `traceback` its formatted traceback.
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
    """The engine, the client or the stream was closed."""

    __module__ = "prefetch"


class BrokenError(Error):
    """The engine can't go on: a fatal CUDA error, its process died, or it was used after a fork."""

    __module__ = "prefetch"


class EndOfStream(Error):
    """`get` was called on a stream that has handed out all its results."""

    __module__ = "prefetch"


class GoneError(ClosedError, BrokenError):
    """A client has no engine, and can't tell whether that is for good."""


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

    type: str
    message: str
    kind: str = ""
    traceback: str = ""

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
    def of_model(cls, error: BaseException) -> Self:
        return cls("ModelError", _text(error), type(error).__name__, _trace(error))

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """An error of the library's own, or of the user's arguments."""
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
        """A bad argument keeps its type, as it would in the caller's own process."""
        if type(error) in (ValueError, TypeError):
            return cls(type(error).__name__, f"{_text(error)}\n\nIn {where}:\n{_trace(error)}")
        return cls.broken(f"{where} failed to start", error)

    @property
    def fatal(self) -> bool:
        """Whether the engine is at fault, so that no later call can succeed."""
        return self.type in ("ClosedError", "BrokenError", "GoneError")

    @property
    def final(self) -> bool:
        """Whether no later call on the same handle can succeed."""
        return self.fatal or self.type in ("Released", "Lost")

    def exception(self) -> Exception:
        if self.type == "ModelError":
            return ModelError(self.kind, self.message, self.traceback)
        return _TYPES.get(self.type, RuntimeError)(self.message)


class Refused(Exception):
    """Inside the engine: what was asked for is not there, which is no fault of the model's."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault


def warn_from_thread(message: str) -> None:
    """For a thread of the library's, which has no caller to raise in where warnings are errors."""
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
    if len(text) > limit:
        text = f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
