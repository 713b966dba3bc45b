"""What the compiler raises."""

from collections.abc import Iterator
from contextlib import contextmanager


class CompileError(RuntimeError):
    """distfuse could not compile a region."""


class Unsupported(CompileError):
    """The region uses something that the compiler knows it cannot express."""


class InvalidGraph(CompileError):
    """An op was given operands that its shape rule refuses."""


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Name the stage in any failure inside it."""
    try:
        yield
    except Unsupported:
        raise
    except Exception as error:
        if getattr(error, "stage", None):
            raise
        failure = CompileError(f"stage '{name}' failed: {type(error).__name__}: {error}")
        failure.stage = name  # type: ignore[attr-defined]
        raise failure from error
