"""Runs a function of rows of logits with the heads that make them, a chunk of rows at a time, forward and backward."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from distfuse.compile.library.loss import ROW_TILE, WORTH_A_SYNC, accumulate_product, chunks, rows_in_a_chunk
from distfuse.compile.library.table import private_autograd, widened
from distfuse.compile.runtime.memory import donated
from distfuse.internals import distributed_api as api
from distfuse.internals.torch_api import storage_owners, without_autocast, without_subclass_functions
from distfuse.mesh.collectives import AxisGroup, Gather

_TORCH_BYTES_PER_LOGIT = 64  # Through torch ops, each of a function's steps leaves a float32 temporary.

Step = tuple[Any, ...]  # The name of a tensor's method that treats each logit alike, and its arguments.
# From a chunk of each head's logits, those rows of each operand, and what all rows share, to results for each row.
RowFunction = Callable[[list[Tensor], list[Tensor], list[Any]], Sequence[Tensor]]


class Product(NamedTuple):
    """`hidden @ weight.T + bias`, in `dtype`. Without a weight, `hidden` are the logits."""

    hidden: Tensor
    weight: Tensor | None
    bias: Tensor | None
    dtype: torch.dtype


def evaluate(products: Sequence[Product], steps: Sequence[Step] = ()) -> Tensor:
    """What products and steps mean, in torch ops."""
    logits = _multiplied(*products[0])
    for product in products[1:]:
        logits = logits + _multiplied(*product)
    for method, *arguments in steps:
        logits = getattr(logits, method)(*arguments)
    return logits


def _multiplied(hidden: Tensor, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if weight is None:
        return hidden.clone(memory_format=torch.contiguous_format)
    return F.linear(hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


def factor_of(steps: Sequence[Step], dtype: torch.dtype) -> float | None:
    """What the steps multiply logits of this dtype by, or None if they do more than scale and widen."""
    factor = 1.0
    for method, *arguments in steps:
        if method in ("mul", "div") and arguments[0]:
            factor = factor * arguments[0] if method == "mul" else factor / arguments[0]
        elif method != "to" or torch.promote_types(dtype, arguments[0]) != arguments[0]:
            return None
    return factor


class Source(NamedTuple):
    """Logits that are the sum of some products of rows. With `tp`, those make this rank's part of the `classes`.

    If `unrounded`, they are the float32 sums of a product in half precision.
    """

    products: Sequence[Product]
    classes: int
    tp: AxisGroup | None = None
    unrounded: bool = False


def map_rows(
    function: RowFunction,
    sources: Sequence[Source],
    operands: Sequence[Tensor],
    shared: Sequence[Any],
    compiled: bool = True,
) -> tuple[Tensor, ...]:
    """`function` of all the rows, of which there must be one at least. Unless `compiled`, its chunks are smaller."""
    from distfuse.compile.target import target_for

    products = [product for source in sources for product in source.products]
    inputs = [x if x is None else x.to(product.dtype) for product in products for x in product[:3]]
    kernels = compiled and target_for(products[0].hidden.device).executor != "reference"
    size = max(4 if source.unrounded else source.products[0].dtype.itemsize for source in sources)
    most_rows = rows_in_a_chunk(max(source.classes for source in sources), size if kernels else _TORCH_BYTES_PER_LOGIT)
    if len(sources) > 1:  # They share a chunk's memory with a gradient, as far as that leaves each processor a row.
        most_rows = max(most_rows // (len(sources) + 1) // ROW_TILE * ROW_TILE, min(most_rows, 2 * ROW_TILE))
    counts = [len(source.products) for source in sources]
    sources = [source._replace(products=()) for source in sources]
    job = _Job(function, sources, counts, len(operands), chunks(len(products[0].hidden), most_rows))
    inputs += [*operands, *shared]
    wanted = [n for n, x in enumerate(inputs) if getattr(x, "requires_grad", False) and torch.is_grad_enabled()]
    return _MapRows.apply(job, wanted, *inputs)


def with_blanks_apart(
    run: Callable[..., tuple[Tensor, ...]],
    present: Tensor,
    sources: Sequence[Source],
    operands: Sequence[Tensor],
    shared: Sequence[Any],
) -> tuple[Tensor, ...]:
    """`run`, which is `map_rows` with its function. The rows that are not `present` are zeros, and need no product."""
    work = len(present) * sum(x.weight.numel() for source in sources for x in source.products if x.weight is not None)
    may_wait = not present.is_cuda or (work >= WORTH_A_SYNC and not torch.cuda.is_current_stream_capturing())
    if any(source.tp for source in sources) or not may_wait:
        return run(sources, operands, shared)
    order, tile = present.argsort(descending=True, stable=True), ROW_TILE if present.is_cuda else 1
    count = max(-(-int(present.sum()) // tile), 1) * tile
    if count > len(present) - 2:  # One row would get a graph of its own.
        return run(sources, operands, shared)
    real, blank = order[:count], order[count:]

    def taken(source: Source) -> Source:
        return source._replace(products=[x._replace(hidden=x.hidden.index_select(0, real)) for x in source.products])

    def zeros(source: Source) -> Source:
        dtype = functools.reduce(torch.promote_types, (x.dtype for x in source.products))
        logits = present.new_zeros((), dtype=dtype).expand(len(blank), source.classes)
        return Source([Product(logits, None, None, dtype)], source.classes)

    parts = [
        run([*map(make, sources)], [x.index_select(0, rows) for x in operands], shared)
        for make, rows in ((taken, real), (zeros, blank))
    ]
    back = order.argsort()
    return tuple(torch.cat(pair).index_select(0, back) for pair in zip(*parts))


@dataclass(frozen=True)
class _Job:
    """Its inputs are each product's hidden states, weight and bias in turn, then the operands, then what is shared."""

    function: RowFunction
    sources: Sequence[Source]
    counts: Sequence[int]  # Of each source's products.
    operands: int
    chunks: Sequence[slice]

    @property
    def first_operand(self) -> int:
        return 3 * sum(self.counts)

    def has_rows(self, place: int) -> bool:
        return place % 3 == 0 if place < self.first_operand else place < self.first_operand + self.operands

    def places(self) -> Iterator[range]:
        """Those of each source's inputs."""
        start = 0
        for count in self.counts:
            yield range(start, start := start + 3 * count)


class _Chunk:
    """The function's results on some rows. Its logits are freed with it."""

    def __init__(self, job: _Job, inputs: Sequence[Any], rows: slice, wanted: Sequence[int]) -> None:
        self.job, self.rows, self.wanted = job, rows, wanted
        self.inputs = [x.detach() if isinstance(x, Tensor) else x for x in inputs]
        self.inputs = [x[rows] if job.has_rows(n) else x for n, x in enumerate(self.inputs)]
        logits = [self._logits(source, places) for source, places in zip(job.sources, job.places())]
        # What autograd differentiates for, and the places of the inputs that get their gradient from each.
        self.leaves = [(x, [n for n in places if n in wanted]) for x, places in zip(logits, job.places())]
        self.leaves += [(self.inputs[n], [n]) for n in wanted if n >= job.first_operand]
        self.leaves = [(x.requires_grad_(), places) for x, places in self.leaves if places]
        rest = self.inputs[job.first_operand :]
        # In one state wherever it is called from, so that forward and backward share a graph.
        with private_autograd(), torch.set_grad_enabled(bool(wanted)), without_subclass_functions():
            self.results = job.function(logits, rest[: job.operands], rest[job.operands :])
        # Beside this chunk, only the one node of autograd that saved them has these, so its gradient may replace them.
        self.spare = [x for x in logits if type(x) is Tensor and storage_owners(x) == 2]

    def _logits(self, source: Source, places: range) -> Tensor:
        products = [Product._make([*self.inputs[n : n + 3], self.inputs[n].dtype]) for n in places[::3]]
        logits = _unrounded(*products) if source.unrounded else evaluate(products)
        if source.tp is None:
            return logits
        with api.labelled("reading the logits, which every rank of tp must do"):
            return Gather.apply(logits, source.classes, source.tp)

    def add_gradients(self, upstream: Sequence[Tensor | None], totals: dict[int, Tensor]) -> None:
        """`upstream` has these rows of each result's gradient. Sums over rows are kept in float32."""
        pairs = [(x, g) for x, g in zip(self.results, upstream) if g is not None and x.requires_grad]
        if not pairs:
            return
        roots, seeds = zip(*pairs)
        with donated(self.spare):
            found = torch.autograd.grad(roots, [x for x, _ in self.leaves], seeds, allow_unused=True)
        tps = {n: source for source, places in zip(self.job.sources, self.job.places()) for n in places if source.tp}
        for gradient, (_, places) in zip(found, self.leaves):
            if gradient is None:
                continue
            if source := tps.get(places[0]):
                gradient = gradient.narrow(1, *source.tp.span(source.classes))  # type: ignore[union-attr]
            for place in places:
                self._add(place, gradient, totals)

    def _add(self, place: int, gradient: Tensor, totals: dict[int, Tensor]) -> None:
        x, role = self.inputs[place], place % 3 if place < self.job.first_operand else None
        if self.job.has_rows(place):
            if place not in totals:
                totals[place] = x.new_empty(self.job.chunks[-1].stop, *x.shape[1:])
            if role is None or self.inputs[place + 1] is None:
                totals[place][self.rows] = gradient
            else:
                torch.mm(gradient.to(x.dtype), self.inputs[place + 1], out=totals[place][self.rows])
            return
        if place not in totals:
            totals[place] = x.new_zeros(x.shape, dtype=torch.promote_types(x.dtype, torch.float32))
        if role == 1:
            accumulate_product(totals[place], gradient.to(x.dtype).T, self.inputs[place - 1], beta=1, alpha=1)
        else:
            totals[place] += gradient if role is None else gradient.sum(0, dtype=totals[place].dtype)


def _unrounded(product: Product) -> Tensor:
    hidden, weight, bias, dtype = product
    assert weight is not None
    logits = hidden.new_empty(len(hidden), len(weight), dtype=torch.promote_types(dtype, torch.float32))
    accumulate_product(logits, hidden, weight.T, beta=0, alpha=1)
    return logits if bias is None else logits.add_(bias)


class _MapRows(torch.autograd.Function):
    """Backward computes the logits again, unless forward could make the gradient that it is asked for."""

    @staticmethod
    def forward(ctx: Any, job: _Job, wanted: list[int], *inputs: Any) -> tuple[Tensor, ...]:
        # A row's gradient for its own hidden states is linear in the one number that backward will bring for that row.
        # In float16 it would underflow without the loss's scale.
        ahead = all(
            n < job.first_operand and n % 3 == 0 and inputs[n + 1] is not None and inputs[n].dtype != torch.float16
            for n in wanted
        )
        parts, slopes = [], dict[int, Tensor]()
        with without_autocast():
            for rows in job.chunks:
                chunk = _Chunk(job, inputs, rows, wanted)
                parts.append([x.detach() for x in chunk.results])
                differentiable = [x.requires_grad for x in chunk.results]
                if ahead and differentiable[0] and parts[-1][0].shape[1:].numel() == 1:
                    chunk.add_gradients([torch.ones_like(parts[-1][0])], slopes)
                del chunk
        results = tuple(map(torch.cat, zip(*parts)))
        ctx.mark_non_differentiable(*(x for x, has_gradient in zip(results, differentiable) if not has_gradient))
        ctx.set_materialize_grads(False)
        ctx.job, ctx.wanted, ctx.sloped = job, wanted, list(slopes)
        ctx.numbers = {n: x for n, x in enumerate(inputs) if not isinstance(x, Tensor)}
        ctx.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs), *slopes.values())
        return results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(ctx.needs_input_grad) - 2
        totals: dict[int, Tensor] = {}
        if ctx.sloped and upstream[0] is not None and all(x is None for x in upstream[1:]):
            factor = widened(upstream[0]).reshape(-1, 1)
            totals = {n: (slope * factor).to(slope.dtype) for n, slope in zip(ctx.sloped, saved[count:])}
        else:
            inputs = [ctx.numbers.get(n, x) for n, x in enumerate(saved[:count])]
            with without_autocast():
                for rows in ctx.job.chunks:
                    seeds = [x if x is None else x[rows] for x in upstream]
                    _Chunk(ctx.job, inputs, rows, ctx.wanted).add_gradients(seeds, totals)
        return None, None, *map(totals.get, range(count))
