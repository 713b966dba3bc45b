"""A model's head and its cross-entropy, in chunks of tokens, so that all the logits never exist at once."""

import contextlib
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distfuse.compile.errors import InvalidGraph
from distfuse.compile.extents import Extent
from distfuse.compile.ir import TensorType, Value
from distfuse.compile.library import cross_entropy as formula
from distfuse.compile.library.table import LibraryOp, aligned, private_autograd, widened
from distfuse.compile.ops import same_shape
from distfuse.compile.runtime.memory import send_to_host
from distfuse.kernels.cross_entropy import LossOptions, cross_entropy

CHUNK_BYTES = 256 * 2**20  # Twice this for a head that trains: each chunk reads and writes all of its gradient.
ROW_TILE = 128
DIFFERENTIABLE = ("hidden", "weight", "bias", "adapter")  # In the order of their gradients.

# From this many multiply-adds (about a millisecond on an H100), skipping ignored tokens is worth a wait for the GPU.
WORTH_A_SYNC = 2**38

# Through torch ops, a logit costs a few fp32 temporaries.
_TORCH_BYTES_PER_LOGIT = 16

# A typical probability over a large vocabulary is subnormal in fp16, so the stored gradient is scaled up by this.
_FP16_GAIN = 256.0

_last_batch = {"full": False}
_known: ContextVar[Any] = ContextVar("labels", default=None)


@contextlib.contextmanager
def known_labels(labels: Any) -> Iterator[None]:
    """For a caller that has the labels of the one loss inside as an array. That then need not wait for the GPU."""
    token = _known.set(labels)
    try:
        yield
    finally:
        _known.reset(token)


@torch.no_grad()
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    class_weight: Tensor | None,
    adapter: Tensor | None = None,
    *,
    upstream: Tensor | None = None,
    hidden_grad: bool = False,
    weight_grad: bool = True,
    bias_grad: bool = True,
    adapter_grad: bool = False,
    kernels: bool,
    **settings: Any,
) -> tuple[Tensor | None, ...]:
    """Each token's loss, and those gradients of `(upstream * losses).sum()` that are asked for.

    The logits are `hidden @ weight.T + bias`, and `settings` are the fields of `LossOptions`. An `adapter` is more
    columns of the weight, which `hidden` then has too, and adds a result for its own gradient. All results but the
    gradient of `hidden` are fp32. A label out of range raises where the host sees it, else its loss is NaN.
    """
    options, wanted = LossOptions(**settings), (hidden_grad, weight_grad, bias_grad, adapter_grad)
    _check_shapes(hidden, weight, labels, class_weight, upstream)
    tokens, classes = len(labels), len(weight)
    kernels = kernels and hidden.dtype != torch.float64
    stride = _round_up(classes, 64)
    most_rows = rows_in_a_chunk(stride, hidden.element_size() if kernels else _TORCH_BYTES_PER_LOGIT, 1 + wanted[1])
    # Sized before ignored tokens are dropped, so that the allocator sees the same request at every step.
    scratch = hidden.new_empty(min(most_rows, _round_up(tokens, ROW_TILE)), stride)
    if scratch.is_cpu:  # A bf16 product there multiplies a row's padding by zero, which a stale NaN survives.
        scratch[:, classes:] = 0

    read_labels = _labels_reader(labels, weight, options.ignore_index)
    # Where the last batch had nothing to skip, the host waits for the labels only once it has given the GPU its work.
    late = labels.is_cuda and _last_batch["full"] and _known.get() is None
    late = late and not torch.are_deterministic_algorithms_enabled()
    kept = None if late else read_labels()
    if kept is not None:
        hidden, labels = hidden.index_select(0, kept), labels.index_select(0, kept)
        upstream = None if upstream is None else upstream.index_select(0, kept)
    count = len(labels)
    wide = torch.promote_types(hidden.dtype, torch.float32)
    labels = _aligned(labels, torch.int64)
    class_weight = None if class_weight is None else _aligned(class_weight, wide)
    upstream = None if upstream is None else _aligned(upstream, wide)

    losses = hidden.new_empty(count, dtype=wide)
    d_hidden = hidden.new_empty(hidden.shape) if wanted[0] else None
    blank, width = weight.new_empty if count else weight.new_zeros, weight.shape[1]
    matrices = [(weight, slice(width), blank(weight.shape, dtype=wide) if weight_grad else None)]
    if adapter is not None:
        matrices.append((adapter, slice(width, None), blank(adapter.shape, dtype=wide) if adapter_grad else None))
    d_bias = weight.new_zeros(classes, dtype=wide) if wanted[2] and bias is not None else None
    bounded = class_weight is None and upstream is None
    gain = _FP16_GAIN if hidden.dtype == torch.float16 and bounded else 1.0
    alpha = options.scale / gain
    row_losses = cross_entropy if kernels else _cross_entropy_by_torch

    for rows in chunks(count, most_rows):
        x = hidden[rows]
        logits = scratch[: len(x), :classes]
        if bias is None:
            torch.mm(x[:, :width], weight.T, out=logits)
        else:
            torch.addmm(bias, x[:, :width], weight.T, out=logits)
        if adapter is not None:
            logits.addmm_(x[:, width:], adapter.T)
        factors = None if upstream is None else upstream[rows]
        row_losses(logits, labels[rows], class_weight, factors, losses[rows], options, gain if any(wanted) else None)
        for matrix, columns, d_matrix in matrices:
            if d_hidden is not None:
                d_hidden[rows, columns].addmm_(logits, matrix, beta=0, alpha=alpha)
            if d_matrix is not None:
                accumulate_product(d_matrix, logits.T, x[:, columns], beta=1 if rows.start else 0, alpha=alpha)
        if d_bias is not None:
            d_bias.add_(logits.sum(0, dtype=wide), alpha=alpha)

    if late:
        read_labels()
    if kept is not None:
        losses = _scatter_rows(losses, kept, tokens)
        d_hidden = None if d_hidden is None else _scatter_rows(d_hidden, kept, tokens)
    d_weight, *d_adapter = (d_matrix for *_, d_matrix in matrices)
    return losses, d_hidden, d_weight, d_bias, *d_adapter


def linear_cross_entropy_weight_grads(upstream: Tensor, *operands: Any, **options: Any) -> tuple[Tensor | None, ...]:
    """The gradients of weight, bias and adapter alone, for an `upstream` that was not known in forward."""
    return linear_cross_entropy(*operands, upstream=upstream, **options)[2:]


def rows_in_a_chunk(classes: int, bytes_per_logit: int, times: int = 1) -> int:
    return max(1, CHUNK_BYTES * times // (classes * bytes_per_logit * ROW_TILE)) * ROW_TILE


def chunks(tokens: int, most_rows: int) -> list[slice]:
    """The fewest chunks of at most `most_rows`, all but the last of one size that is a multiple of `ROW_TILE`."""
    if not tokens:
        return []
    size = _round_up(math.ceil(tokens / math.ceil(tokens / most_rows)), ROW_TILE)
    return [slice(start, min(start + size, tokens)) for start in range(0, tokens, size)]


def _check_shapes(
    hidden: Tensor, weight: Tensor, labels: Tensor, class_weight: Tensor | None, upstream: Tensor | None
) -> None:
    """The kernel trusts these lengths."""
    for name, tensor, of in (
        ("labels", labels, hidden),
        ("upstream", upstream, hidden),
        ("weight", class_weight, weight),
    ):
        if tensor is not None and tensor.shape != of.shape[:1]:
            raise ValueError(f"cross-entropy needs its {name} in the shape ({len(of)},), not {tuple(tensor.shape)}")
    if not len(weight):
        raise ValueError("cross-entropy needs at least one class, but the head's weight has no rows")


def _labels_reader(labels: Tensor, weight: Tensor, ignore_index: int) -> Callable[[], Tensor | None]:
    """Starts the labels on their way to the host, if they are worth it, for `_rows_worth_keeping`."""
    known = _known.get()
    is_small = known is None and len(labels) * weight.numel() < WORTH_A_SYNC
    if labels.is_cuda and (is_small or torch.cuda.is_current_stream_capturing()):
        return lambda: None
    wait = send_to_host(labels) if known is None else lambda: torch.from_numpy(known).flatten()

    def read() -> Tensor | None:
        kept = _rows_worth_keeping(wait(), len(weight), ignore_index, ROW_TILE if labels.is_cuda else 1)
        _last_batch["full"] = kept is None
        return None if kept is None else kept.to(labels.device, non_blocking=True)

    return read


def _rows_worth_keeping(seen: Tensor, classes: int, ignore_index: int, tile: int) -> Tensor | None:
    """The tokens whose labels count, or None to take all: a GEMM gains nothing until it loses a whole tile."""
    counted = seen != ignore_index
    wrong = seen[counted & ((seen < 0) | (seen >= classes))]
    if len(wrong):
        raise IndexError(
            f"label {int(wrong[0])} is out of bounds for {classes} classes: resize the model's embeddings to the "
            f"tokenizer, or mark the token as ignored with {ignore_index}"
        )
    # Ignored tokens fill the last tile, as cuBLAS looks for a kernel at each new size.
    size = _round_up(int(counted.sum()), tile)
    return None if size >= len(seen) else counted.argsort(descending=True, stable=True)[:size]


def _cross_entropy_by_torch(
    logits: Tensor,
    labels: Tensor,
    class_weight: Tensor | None,
    upstream: Tensor | None,
    losses: Tensor,
    options: LossOptions,
    gain: float | None,
) -> None:
    """What `cross_entropy` does, through torch ops."""
    classes, smoothing = logits.shape[1], options.smoothing
    wrong = (labels != options.ignore_index) & ((labels < 0) | (labels >= classes))
    targets = formula.targets_of(labels.masked_fill(wrong, options.ignore_index), class_weight, options.ignore_index)
    z = formula.shaped(logits, options.scale, options.softcap)
    top, log_sum, total = formula.statistics(z, class_weight, smoothing != 0)
    picked = z.gather(1, targets.labels[:, None])[:, 0] - top
    losses.copy_(formula.losses_from_statistics(log_sum, picked, total, targets, classes, smoothing))
    losses.masked_fill_(wrong, math.nan)
    if gain is not None:
        factors = torch.full_like(losses, gain) if upstream is None else gain * upstream
        logits.copy_(formula.logit_gradients(z, top, log_sum, factors, targets, smoothing, options.softcap))
        logits.masked_fill_(wrong[:, None], math.nan)


def accumulate_product(total: Tensor, a: Tensor, b: Tensor, *, beta: float, alpha: float) -> None:
    """`total = beta * total + alpha * a @ b`, with no rounding to the operands' precision."""
    if a.is_cuda and a.dtype != total.dtype:
        torch.addmm(total, a, b, out_dtype=total.dtype, beta=beta, alpha=alpha, out=total)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype), beta=beta, alpha=alpha)


def _scatter_rows(values: Tensor, rows: Tensor, count: int) -> Tensor:
    return values.new_zeros(count, *values.shape[1:]).index_copy_(0, rows, values)


def _aligned(vector: Tensor, dtype: torch.dtype) -> Tensor:
    return aligned(vector.to(dtype).contiguous())


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _reference(*operands: Any, upstream: Tensor | None = None, **options: Any) -> list[Tensor | None]:
    """By torch's own cross-entropy and autograd, so that a mistake in our formula shows."""
    hidden, weight, bias, labels, class_weight = operands[:5]
    head = [hidden, weight, bias, *(x for x in operands[5:] if x is not None)]
    wanted = (options.get(f"{x}_grad", False) for x in DIFFERENTIABLE)
    settings = {"ignore_index": options["ignore_index"], "label_smoothing": options["smoothing"], "reduction": "none"}
    leaves: list[Any] = [x if x is None else x.detach().requires_grad_(needed) for x, needed in zip(head, wanted)]
    totals = [widened(torch.zeros_like(x)) if x is not None and x.requires_grad else None for x in leaves]
    losses = widened(hidden.new_empty(len(hidden)))
    class_weight = None if class_weight is None else class_weight.to(losses.dtype)
    for rows in formula.reference_chunks(len(hidden), len(weight)):
        with private_autograd():
            matrix = torch.cat(leaves[1::2], 1) if leaves[3:] else leaves[1]
            z = formula.shaped(F.linear(leaves[0][rows], matrix, leaves[2]), options["scale"], options["softcap"])
            part = F.cross_entropy(z, labels[rows], class_weight, **settings)
            if part.requires_grad:
                part.backward(torch.ones_like(part) if upstream is None else upstream[rows].to(part.dtype))
        losses[rows] = part.detach()
        for total, leaf in zip(totals, leaves):
            if total is not None:
                total += leaf.grad
                leaf.grad = None
    return [losses, *totals]


def _check(hidden: Value, weight: Value, *rest: Any, **_options: Any) -> None:
    width = weight.shape[-1] + sum(adapter.shape[-1] for adapter in rest[3:] if adapter is not None)
    if weight.rank != 2 or not same_shape(hidden.shape[1:], (width,)):
        raise InvalidGraph(f"a head of {weight} does not fit {hidden}")


def _results(hidden: Value, weight: Value, *rest: Any, **options: Any) -> list[TensorType | None]:
    return [
        TensorType(hidden.shape[:1], torch.float32),
        TensorType(hidden.shape, hidden.dtype) if options.get("hidden_grad") else None,
        TensorType(weight.shape, torch.float32) if options["weight_grad"] else None,
        TensorType(weight.shape[:1], torch.float32) if options["bias_grad"] else None,
        *(
            TensorType(x.shape, torch.float32) if options.get("adapter_grad") else None
            for x in rest[3:]
            if x is not None
        ),
    ]


def _flops(hidden: Value, weight: Value, *_rest: Any, **options: Any) -> Extent:
    return 2 * (1 + options.get("hidden_grad", False) + options["weight_grad"]) * hidden.shape[0] * weight.numel


_HEAD = (
    "Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, Tensor? class_weight, Tensor? adapter, *, "
    "int ignore_index, float smoothing, float scale, float softcap, bool weight_grad, bool bias_grad, bool adapter_grad"
)
LibraryOp(
    f"{_HEAD}, bool hidden_grad",
    run=linear_cross_entropy,
    reference=_reference,
    results=_results,
    check=_check,
    flops=_flops,
).register()
LibraryOp(
    f"Tensor upstream, {_HEAD}",
    run=linear_cross_entropy_weight_grads,
    reference=lambda upstream, *operands, **options: _reference(*operands, upstream=upstream, **options)[2:],
    results=lambda upstream, *operands, **options: _results(*operands, **options)[2:],
    flops=lambda upstream, *operands, **options: _flops(*operands, **options),
).register()
