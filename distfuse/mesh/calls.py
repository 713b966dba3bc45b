"""A call of a head whose product is put off: what it must keep for that, and the two ways to compute it later."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from distfuse.compile.runtime.memory import send_to_host
from distfuse.internals.torch_api import autograd_tracks, version_of, without_autocast
from distfuse.mesh.chunks import Product, RowFunction, Source, Step, map_rows, with_blanks_apart
from distfuse.mesh.collectives import AxisGroup
from distfuse.mesh.formulas import Applied, Logits, Move, Operand, Program, calls_in, flattened, parts_of, program_of

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FILL = "_distfuse_fill"


class Compiler(Protocol):
    """What `jit` adds to a head."""

    def compiled(self, program: Program) -> RowFunction | None:
        """None runs it through torch's ops."""

    def report(self, message: str) -> None:
        """For `explain`."""


class Head(Compiler, Protocol):
    """An output layer. Its logits are one product; or, with its classes split over `tp`, also those of its adapters."""

    @property
    def tp(self) -> AxisGroup | None: ...

    def project(self, products: Sequence[Product]) -> Tensor:
        """All the logits."""

    def score(
        self, products: Sequence[Product], steps: Sequence[Step], target: Tensor, options: dict[str, Any]
    ) -> Tensor | None:
        """`F.cross_entropy` of the rows of logits after the steps, or None if it has no special way to that."""


def postpone(hidden: Tensor, fill: Callable[[], None]) -> None:
    """These hidden states have their values only once `fill` has run. It changes no version, and may run again."""
    vars(hidden)[_FILL] = fill


def postponed_like(view: Tensor, hidden: Tensor) -> Tensor:
    if fill := vars(hidden).get(_FILL):
        postpone(view, fill)
    return view


def filled(hidden: Tensor) -> Tensor:
    if fill := vars(hidden).get(_FILL):
        fill()
    return hidden


@functools.cache
def _optimizer_steps() -> list[int]:
    """Holds a count of all optimizers' steps from now on. A fused one changes no version of what it writes to."""
    steps = [0]

    def count(*_details: Any) -> None:
        if not torch.compiler.is_compiling():
            steps[0] += 1

    register_optimizer_step_post_hook(count)
    return steps


@dataclass(eq=False)
class Call:
    """One call of a head, shared by all the lazy tensors made from it."""

    head: Head
    product: Product
    classes: int
    may_be_freed: bool
    fusable: bool = True
    scored: bool = False
    cp: AxisGroup | None = None  # Ranks that all hold these logits, and share the work of a cross-entropy.
    tracked: bool = field(default_factory=autograd_tracks)
    refusal: str = ""  # Why a reduction was not fused.
    hooks: list[Callable[[Tensor], Any]] = field(default_factory=list)  # These only ask when backward begins.

    def __post_init__(self) -> None:
        hidden, weight, bias, dtype = self.product

        def lasting(x: Tensor | None) -> Tensor | None:
            """An optimizer may step, and FSDP may free the weight, before the logits are read."""
            if x is None:
                return None
            return x.detach().to(dtype, copy=True) if x.requires_grad or self.may_be_freed else x.detach()

        self.snapshot = Product(hidden.detach(), lasting(weight), lasting(bias), dtype)
        self._versions, self._parameters = self._versions_now(), self._parameters_now()
        # A write through `.data` or NumPy changes no version.
        pairs: list[Any] = [(x, y) for x, y in zip(self.product[:3], self.snapshot) if x is not None and _address(x)]
        pairs = [(x, y) for x, y in pairs if _FILL not in vars(x)]
        if weight is None or (hidden.is_cuda and torch.cuda.is_current_stream_capturing()):
            pairs = []  # Nobody else has such a `hidden`, and a CUDA graph cannot wait for an answer.
        self._copies = [(x, kept) for x, kept in pairs if _address(x) != _address(kept)]
        self._sums = [(kept, _checksum(kept)) for x, kept in pairs if _address(x) == _address(kept)]

    @property
    def needs_gradient(self) -> bool:
        return self.tracked and any(x is not None and x.requires_grad for x in self.product[:3])

    def rows_of(self, product: Product, moves: Sequence[Move]) -> Product:
        """`product` is this call's own, or stands for it."""
        filled(self.product.hidden)
        hidden = product.hidden
        for move in moves:
            hidden = move(hidden)
        return product._replace(hidden=hidden)

    def check_snapshot(self) -> Callable[[], bool]:
        """Starts asking whether it still has its values. The answer waits for no work that is queued meanwhile."""
        answers = [send_to_host((_checksum(x) == sums).all()) for x, sums in self._sums]
        return lambda: self._versions == self._versions_now() and all(answer() for answer in answers)

    def is_unchanged(self, by_value: bool) -> bool:
        """Whether a loss may read the head itself, as it must for the gradient, in place of the snapshot."""
        if self._versions != self._versions_now() or self._parameters != self._parameters_now():
            return False
        return not by_value or (
            self.check_snapshot()() and all(torch.equal(x.detach().to(kept.dtype), kept) for x, kept in self._copies)
        )

    def _parameters_now(self) -> list[tuple[int, ...]]:
        parameters = [x for x in self.product[1:3] if x is not None]
        return [(version_of(x), _address(x), _optimizer_steps()[0] if x.requires_grad else 0) for x in parameters]

    def _versions_now(self) -> list[int]:
        return [version_of(x) for x in self.snapshot[:3] if x is not None]


def _address(x: Tensor) -> int:
    return x.data_ptr() if type(x) in (Tensor, torch.nn.Parameter) else 0  # `estimate` passes imagined tensors.


def _checksum(x: Tensor) -> Tensor:
    """The sum of each row's bits: one pass at the memory's speed, and exact in any order."""
    size = x.element_size()
    in_words = x.is_contiguous() and not (x.shape[-1] * size % 8 or x.storage_offset() * size % 8 or x.data_ptr() % 8)
    bits = x.view(_INTEGERS[8 if in_words else size])
    return bits.sum(-1, dtype=bits.dtype)


def project(logits: Logits) -> Tensor:
    """All of them, as they would have been at the time of their calls."""
    calls = calls_in(logits)
    checks = [call.check_snapshot() for call in calls]
    whole = calls[0].head.project([call.rows_of(call.snapshot, moves) for call, moves in logits.terms])
    _require_intact(checks)
    for call in calls:
        call.fusable = False
    return whole


def reduce_rows(formula: Applied) -> tuple[Tensor, ...]:
    """The results of a formula, which should be far narrower than the logits, with a history of their own."""
    program, sources, operands, shared = program_of(formula)
    calls = calls_in(formula)
    live = {flattened(x) if isinstance(x, Logits) else x for x in parts_of(formula, with_gradients=True)}

    def source_of(logits: Logits) -> Source:
        products = []
        for call, moves in logits.terms:
            filled(call.product.hidden)
            tensors = map(_with_history, call.snapshot[:3], call.product[:3]) if logits in live else call.snapshot[:3]
            products.append(call.rows_of(Product._make([*tensors, call.product.dtype]), moves))
        return Source(products, call.classes, call.head.tp)

    def given(x: Any) -> Any:
        if not isinstance(x, Operand):
            return x
        return x.arranged(_with_history(x.copy, x.tensor) if x in live else x.copy)

    checks = [call.check_snapshot() for call in calls]
    compiled = calls[0].head.compiled(program)
    with without_autocast():
        inputs = [*map(source_of, sources)], [*map(given, operands)], [*map(given, shared)]
        run = functools.partial(map_rows, compiled or program.function(), compiled=compiled is not None)
        present = _present_rows(sources)
        results = run(*inputs) if present is None else with_blanks_apart(run, present, *inputs)
    _require_intact(checks)
    for result in (x for x in results if x.requires_grad):
        for hook in (hook for call in calls for hook in call.hooks):
            result.register_hook(hook)
    return results


def _present_rows(sources: Sequence[Logits]) -> Tensor | None:
    """Whether each row is more than zeros that stand for padding. None if all may be."""
    terms = [term for logits in sources for term in logits.terms]
    if not all(term.has_blanks() and term.call.product.weight is not None for term in terms):
        return None
    marks = []
    for call, moves in terms:
        ones = torch.ones(*call.product.hidden.shape[:-1], 1, device=call.product.hidden.device)
        marks.append(call.rows_of(call.product._replace(hidden=ones), moves).hidden[:, 0] != 0)
    return functools.reduce(torch.logical_or, marks)


def _require_intact(checks: Sequence[Callable[[], bool]]) -> None:
    if not all(is_intact() for is_intact in checks):
        raise RuntimeError(
            "these logits were never computed, and the head or its input has since been changed in place: "
            "keep logits.clone(), made before that change"
        )


def _with_history(value: Any, original: Any) -> Any:
    return _WithHistory.apply(original, value) if original is not None and original.requires_grad else value


class _WithHistory(torch.autograd.Function):
    """The value that a tensor had, whose gradient goes to that tensor."""

    @staticmethod
    def forward(_ctx: Any, _original: Tensor, value: Tensor) -> Tensor:
        return value.detach()

    @staticmethod
    def backward(_ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return gradient, None
