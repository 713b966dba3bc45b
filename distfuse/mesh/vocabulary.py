"""Cross-entropy over a head that is split by vocabulary. Logits exist a chunk of rows at a time, on one rank."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from distfuse.compile.library import cross_entropy as formula
from distfuse.internals import distributed_api as api
from distfuse.internals.torch_api import without_autocast
from distfuse.mesh.calls import Compiler
from distfuse.mesh.chunks import Product, RowFunction, Step, evaluate, factor_of
from distfuse.mesh.collectives import AxisGroup, Gather
from distfuse.mesh.formulas import Program

CHUNK_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class SplitHead:
    """The `Head` of logits whose classes are split over the ranks of tp."""

    tp: AxisGroup
    vocabulary: int
    compiler: Compiler | None = field(default=None, compare=False)  # A split head works without `jit` too.

    def project(self, products: Sequence[Product]) -> Tensor:
        with api.labelled("reading the logits, which every rank of tp must do"):
            return Gather.apply(evaluate(products), self.vocabulary, self.tp)

    def score(
        self, products: Sequence[Product], steps: Sequence[Step], target: Tensor, options: dict[str, Any]
    ) -> Tensor | None:
        """None also for options that torch should refuse."""
        weight, reduction, smoothing = options["weight"], options["reduction"], options["label_smoothing"]
        if options["size_average"] is not None or options["reduce"] is not None or not len(target):
            return None
        if reduction not in ("mean", "sum", "none") or not 0 <= smoothing <= 1:
            return None
        if weight is not None and weight.shape != (self.vocabulary,):
            return None
        dtype = next((step[1] for step in reversed(steps) if step[0] == "to"), products[0].dtype)
        factor = factor_of(steps, products[0].dtype) if len({product.dtype for product in products}) == 1 else None
        tensors = [t if t is None else t.to(product.dtype) for product in products for t in product[:3]]
        if factor is not None:  # With no steps left, the loss can take its kernel.
            steps, tensors = (
                (),
                [t if t is None or i % 3 == 1 or factor == 1 else t * factor for i, t in enumerate(tensors)],
            )
        targets = formula.targets_of(target, weight, options["ignore_index"])
        classes = torch.ones(self.vocabulary, device=target.device) if weight is None else weight
        classes.gather(0, targets.labels)  # Refuses a label outside the vocabulary.
        mine = classes.narrow(0, *self.tp.span(self.vocabulary)) if smoothing else None
        log_sum, picked, total = _Statistics.apply(self, steps, targets.labels, mine, *tensors)
        losses = formula.losses_from_statistics(log_sum, picked, total, targets, self.vocabulary, smoothing)
        return formula.reduced(losses, targets.shares.sum(), reduction).to(dtype)

    def compiled(self, program: Program) -> RowFunction | None:
        return self.compiler.compiled(program) if self.compiler else None

    def report(self, message: str) -> None:
        if self.compiler:
            self.compiler.report(message)


def _chunks(tensors: Sequence[Any]) -> Iterator[tuple[slice, list[Any]]]:
    """Some rows at a time, and their products. `tensors` are each product's hidden states, weight and bias in turn."""
    size = max(1, CHUNK_ELEMENTS // len(tensors[1]))
    for start in range(0, len(tensors[0]), size):
        rows = slice(start, start + size)
        yield rows, [Product(x[rows], w, b, x.dtype) for x, w, b in zip(tensors[::3], tensors[1::3], tensors[2::3])]


def _widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _takes_kernel(chunk: list[Any], steps: Sequence[Step], classes: Tensor | None) -> bool:
    from distfuse.compile.target import target_for

    x = chunk[0].hidden
    has_data = type(x) is Tensor  # `estimate` passes imagined tensors.
    simple = classes is None and not steps and x.dtype != torch.float64
    return simple and has_data and target_for(x.device).executor != "reference"


def _through_kernel(chunk: list[Any], column: Tensor, upstream: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The chunk's logits, those in `column`, and each row's log-sum-exp on this rank.

    With `upstream`, the logits come back as this rank's own softmax times that, except in `column`.
    """
    from distfuse.kernels import cross_entropy as kernel

    x, weight, bias, _ = chunk[0]
    length = len(weight)
    # An uneven part must not misalign the rows. A CPU's bf16 product reads the padding, where a NaN may lie.
    logits = (x.new_zeros if x.is_cpu else x.new_empty)(len(x), -(-length // 64) * 64)[:, :length]
    if bias is None:
        torch.mm(x, weight.T, out=logits)
    else:
        torch.addmm(bias, x, weight.T, out=logits)
    for x, weight, bias, _ in chunk[1:]:
        logits.addmm_(x, weight.T)
        if bias is not None:
            logits += bias
    picked = logits.gather(1, column).squeeze(1).float()
    losses, options = torch.empty_like(picked), kernel.LossOptions(-1, 0.0, 1.0, 0.0)
    gain = None if upstream is None else 1.0
    kernel.cross_entropy(logits, column.squeeze(1).clone(), None, upstream, losses, options, gain)
    return logits, picked, losses + picked


def _statistics(chunk: list[Any], steps: Sequence[Step], column: Tensor, classes: Tensor | None) -> Tensor:
    if _takes_kernel(chunk, steps, classes):
        _, picked, normalizer = _through_kernel(chunk, column, None)
        return torch.stack([normalizer, picked, torch.zeros_like(picked)])
    logits = _widened(evaluate(chunk, steps))
    picked = logits.gather(1, column).squeeze(1)
    total = torch.zeros_like(picked) if classes is None else (logits * classes).sum(1)
    return torch.stack([logits.logsumexp(1), picked, total])


def _gradients(
    chunk: list[Any], steps: Sequence[Step], column: Tensor, classes: Tensor | None, facts: Tensor, wanted: list[int]
) -> Sequence[Tensor]:
    """Of the products' tensors in the `wanted` places."""
    normalizer, own_normalizer, of_normalizer, of_picked, of_total = facts
    if _takes_kernel(chunk, steps, classes):
        gradient, picked, _ = _through_kernel(chunk, column, of_normalizer * (own_normalizer - normalizer).exp())
        in_column = of_normalizer * (picked - normalizer).exp() + of_picked
        gradient.scatter_(1, column, in_column.unsqueeze(1).to(gradient.dtype))
        rules = (lambda p: gradient @ p.weight, lambda p: gradient.T @ p.hidden, lambda p: gradient.sum(0))
        return [rules[place % 3](chunk[place // 3]) for place in wanted]
    sources = [chunk[place // 3][place % 3].requires_grad_() for place in wanted]
    with torch.enable_grad():
        logits = evaluate(chunk, steps)
    gradient = (logits.detach() - normalizer.unsqueeze(1)).exp_().mul_(of_normalizer.unsqueeze(1))
    gradient.scatter_add_(1, column, of_picked.unsqueeze(1))
    if classes is not None:
        gradient.addr_(of_total, classes.to(gradient.dtype))
    return torch.autograd.grad(logits, sources, gradient.to(logits.dtype))


class _Statistics(torch.autograd.Function):
    """Each row's log-sum-exp, target logit and class-weighted sum, over all ranks.

    Backward computes the logits again, so that one small collective serves any number of chunks.
    """

    @staticmethod
    def forward(
        ctx: Any, head: SplitHead, steps: Sequence[Step], target: Tensor, classes: Tensor | None, *tensors: Any
    ) -> tuple[Tensor, ...]:
        start, length = head.tp.span(head.vocabulary)
        here = (target >= start) & (target < start + length)
        column = (target - start).clamp(0, length - 1).unsqueeze(1)
        own = torch.cat([_statistics(chunk, steps, column[rows], classes) for rows, chunk in _chunks(tensors)], 1)
        own[1].masked_fill_(~here, 0)
        ranks = api.all_gather(own, head.tp.size, head.tp.group)
        normalizer = ranks[:, 0].logsumexp(0)
        ctx.steps = steps
        ctx.save_for_backward(normalizer, own[0], column, here, classes, *tensors)
        return normalizer, ranks[:, 1].sum(0), ranks[:, 2].sum(0)

    @staticmethod
    def backward(ctx: Any, of_normalizer: Tensor, of_picked: Tensor, of_total: Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        normalizer, own_normalizer, column, here, classes, *tensors = ctx.saved_tensors
        facts = torch.stack([normalizer, own_normalizer, of_normalizer, of_picked * here, of_total])
        wanted = [place for place, needed in enumerate(ctx.needs_input_grad[4:]) if needed]
        totals: list[Any] = [None] * len(tensors)
        with without_autocast():
            for rows, chunk in _chunks([t if t is None else t.detach() for t in tensors]):
                found = _gradients(chunk, ctx.steps, column[rows], classes, facts[:, rows], wanted)
                for place, gradient in zip(wanted, found):
                    if place % 3 == 0:  # Hidden states, of which each chunk has its own rows.
                        totals[place] = totals[place] if rows.start else torch.empty_like(tensors[place])
                        totals[place][rows] = gradient
                    else:
                        totals[place] = totals[place].add_(gradient) if rows.start else _widened(gradient)
        return None, None, None, None, *totals
