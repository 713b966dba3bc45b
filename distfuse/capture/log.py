"""What happened while something was compiled: the facts behind `distfuse.explain`."""

from __future__ import annotations

import warnings
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from distfuse.capture.budget.sizes import read_budget
from distfuse.compile.errors import CompileError

if TYPE_CHECKING:
    from distfuse.capture.calling import CompiledGraph


LOG = "_distfuse_log"  # The attribute of compiled functions and modules that holds theirs.
PADDINGS = ("auto", "skip", "compute")
PRECISIONS = ("fp8",)
LOGS: weakref.WeakSet[CompileLog] = weakref.WeakSet()  # For a profiler.


class FallbackWarning(UserWarning):
    """A region runs eagerly."""


@dataclass(frozen=True)
class Fallback:
    """An op that the compiler does not know, or a region that ran eagerly."""

    name: str
    reason: str
    source: str = ""

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}" + (f" ({self.source})" if self.source else "")


@dataclass(frozen=True, eq=False)
class Compilation:
    """One captured graph. `why` is the guard that an earlier one failed; `graphs` is None if it runs eagerly.

    A whole step is compiled in several parts, and has `stages` of its own.
    """

    region: str
    why: str
    graphs: tuple[CompiledGraph, ...] | None
    notes: tuple[str, ...] = ()
    cached: bool = False
    seconds: dict[str, float] = field(default_factory=dict)
    stages: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def joining(region: str, parts: Sequence[Compilation]) -> Compilation:
        graphs, notes = (sum((getattr(part, name) for part in parts), ()) for name in ("graphs", "notes"))
        seconds = dict(sum((Counter(part.seconds) for part in parts), Counter()))
        return Compilation(region, "", graphs, notes, all(part.cached for part in parts), seconds)  # type: ignore[arg-type]


@dataclass(eq=False)
class CompileLog:
    """Shared by all regions of one `jit` call, and by copies of the module."""

    strict: bool = False
    padding: str = "auto"
    memory: int | str | None = None
    precision: str | None = None
    memory_plan: list[str] = field(default_factory=list)
    tokens_given: int = 0
    tokens_computed: int = 0
    compilations: list[Compilation] = field(default_factory=list)
    fallbacks: dict[Fallback, None] = field(default_factory=dict)
    graph_breaks: dict[str, None] = field(default_factory=dict)
    outside: dict[str, None] = field(default_factory=dict)
    declined: dict[str, None] = field(default_factory=dict)  # Rewrites that would have joined two regions.
    # Each compiled module's name, and the `forward` that it was given.
    forwards: weakref.WeakKeyDictionary[Any, tuple[str, weakref.ref[Any]]] = field(
        default_factory=weakref.WeakKeyDictionary
    )

    def __post_init__(self) -> None:
        if self.padding not in PADDINGS:
            raise ValueError(
                f"padding is {self.padding!r}: pass 'auto' to skip what nothing reads, 'skip' to get zeros where "
                "attention_mask is 0, or 'compute' to compute every position"
            )
        if self.precision not in (None, *PRECISIONS):
            raise ValueError(f"precision is {self.precision!r}: pass 'fp8', or leave it out for the model's own")
        self.memory = read_budget(self.memory)
        LOGS.add(self)

    def give_up(self, region: str, reason: str, source: str = "", cause: Exception | None = None) -> None:
        fallback = Fallback(region, f"runs eagerly, as {reason}", source)
        if self.strict:
            message = f"distfuse cannot compile {region}, as {reason}" + (f" ({source})" if source else "")
            raise CompileError(f"{message}. Without strict=True it runs eagerly.") from cause
        if not any(known.name == region for known in self.fallbacks):
            warnings.warn(f"distfuse: {fallback}. See distfuse.explain.", FallbackWarning, stacklevel=2)
        self.fallbacks[fallback] = None

    def uncompiled_since(self) -> list[Fallback]:
        """Whoever wraps a `forward` keeps it alive, and whoever replaces it does not."""
        reason = "runs eagerly, as its forward was replaced after jit: call jit again"
        return [Fallback(name, reason) for name, forward in self.forwards.values() if forward() is None]

    def __deepcopy__(self, _memo: dict[int, Any]) -> CompileLog:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return CompileLog, (self.strict, self.padding, self.memory, self.precision)
