"""Cross-entropy of each row of logits, which may then be overwritten with its own gradient."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from distfuse.kernels import prelude as P
from distfuse.kernels.launch import launch
from distfuse.kernels.signature import int64x16

# A thread owns runs of this many logits and their running maximum, so the loops need no synchronisation.
RUN = tl.constexpr(8)


@dataclass(frozen=True)
class LossOptions:
    """The loss is `F.cross_entropy` of `scale * logits`, soft-capped unless `softcap` is zero."""

    ignore_index: int
    smoothing: float
    scale: float
    softcap: float


@triton.jit
def _load_runs(row: tl.tensor, runs: tl.tensor, classes: tl.tensor, POLICY: tl.constexpr) -> tl.tensor:
    """`runs` holds the first column of each run. Rows are padded, so a run that starts in one ends in it."""
    return tl.load(row + runs + tl.arange(0, RUN)[None, :], (runs >= 0) & (runs < classes), eviction_policy=POLICY)


@triton.jit
def _transform(
    x: tl.tensor, scale: tl.tensor, softcap: tl.tensor, SCALED: tl.constexpr, CAPPED: tl.constexpr
) -> tl.tensor:
    z = x.to(tl.float32)
    if CAPPED:
        z = softcap * P.tanh(z * (scale / softcap))
    elif SCALED:
        z *= scale
    return z


@triton.jit
def cross_entropy_rows(
    logits: tl.tensor,
    labels: tl.tensor,
    class_weight: tl.tensor,
    upstream: tl.tensor,
    losses: tl.tensor,
    stride: int64x16,
    classes: tl.int32,
    ignore_index: tl.int64,
    smoothing: tl.float32,
    scale: tl.float32,
    softcap: tl.float32,
    gain: tl.float32,
    GRADIENT: tl.constexpr,
    SMOOTHED: tl.constexpr,
    SCALED: tl.constexpr,
    CAPPED: tl.constexpr,
    RAGGED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    row = logits + token * stride
    runs = tl.arange(0, BLOCK // RUN)[:, None] * RUN
    within = tl.arange(0, RUN)[None, :]
    blocks = tl.cdiv(classes, BLOCK)
    # Each block is loaded one step ahead of its use, so that memory is busy during the arithmetic.
    x = _load_runs(row, runs, classes, "")
    label = tl.load(labels + token)
    if label == ignore_index:
        tl.store(losses + token, 0.0)
        if GRADIENT:
            for block in range(blocks):
                tl.store(row + block * BLOCK + runs + within, tl.zeros_like(x), block * BLOCK + runs < classes)
        return

    known = (label >= 0) & (label < classes)
    target = tl.where(known, label, 0).to(tl.int32)
    picked = _transform(tl.load(row + target), scale, softcap, SCALED, CAPPED)
    on_target = tl.where(known, 1 - smoothing, float("nan"))
    if class_weight is not None:
        on_target *= tl.load(class_weight + target)

    tops = tl.full((BLOCK // RUN, 1), -3e38, tl.float32)  # Finite, so that logits of -inf give no NaN.
    sums = tl.zeros_like(tops)
    weight_sums = tl.zeros_like(tops)
    logit_sums = tl.zeros_like(tops)
    for block in range(blocks):
        first = block * BLOCK + runs
        z = _transform(x, scale, softcap, SCALED, CAPPED)
        x = _load_runs(row, first + BLOCK, classes, "")
        inside = (first + within if RAGGED else first) < classes
        if SMOOTHED:
            weights = tl.where(inside, tl.full(z.shape, 1, tl.float32), 0.0)
            if class_weight is not None:
                weights = tl.load(class_weight + first + within, inside, 0.0)
            weight_sums += tl.sum(weights, 1, keep_dims=True)
            logit_sums += tl.sum(tl.where(inside, weights * (z - picked), 0.0), 1, keep_dims=True)
        z = tl.where(inside, z, float("-inf"))
        raised = tl.maximum(tops, tl.max(z, 1, keep_dims=True))
        sums = sums * tl.exp2((tops - raised) * P.LOG2_E) + tl.sum(tl.exp2((z - raised) * P.LOG2_E), 1, keep_dims=True)
        tops = raised

    # The way back starts with the blocks read last, which are the likeliest to be in L2 still.
    if GRADIENT:
        x = _load_runs(row, (blocks - 1) * BLOCK + runs, classes, "evict_first")
    top = tl.max(tl.max(tops, 0), 0)
    total = tl.sum(tl.sum(sums * tl.exp2((tops - top) * P.LOG2_E), 0), 0)
    per_class = smoothing / classes
    mass = on_target
    if SMOOTHED:
        mass += per_class * tl.sum(tl.sum(weight_sums, 0), 0)
    loss = mass * (top - picked + P.log(total))
    if SMOOTHED:
        loss -= per_class * tl.sum(tl.sum(logit_sums, 0), 0)
    tl.store(losses + token, loss)

    if GRADIENT:
        if upstream is not None:
            gain *= tl.load(upstream + token)
        share = gain * mass / total
        for block in range(blocks):
            first = (blocks - 1 - block) * BLOCK + runs
            z = _transform(x, scale, softcap, SCALED, CAPPED)
            x = _load_runs(row, first - BLOCK, classes, "evict_first")
            gradient = tl.exp2((z - top) * P.LOG2_E) * share
            gradient = tl.where(within == target - first, gradient - gain * on_target, gradient)
            if SMOOTHED:
                if class_weight is not None:
                    inside = (first + within if RAGGED else first) < classes
                    gradient -= gain * per_class * tl.load(class_weight + first + within, inside, 0.0)
                else:
                    gradient -= gain * per_class
            if CAPPED:
                squashed = z * (1 / softcap)
                gradient *= 1 - squashed * squashed
            narrowed = P.narrow(gradient, logits.dtype.element_ty)
            tl.store(row + first + within, narrowed, first < classes, eviction_policy="evict_first")


def launch_settings(classes: int) -> tuple[int, int]:
    """Block and warps. Long rows get a whole multiprocessor each, so that all rows in flight fit in L2."""
    block = min(max(256, 1 << (classes - 1).bit_length()), 16384)
    return block, max(1, block // 512)


def cross_entropy(
    logits: torch.Tensor,
    labels: torch.Tensor,
    class_weight: torch.Tensor | None,
    upstream: torch.Tensor | None,
    losses: torch.Tensor,
    options: LossOptions,
    gain: float | None,
) -> None:
    """Fill `losses`. With a `gain`, overwrite `logits` with `gain * upstream` times d loss / d (scale * logits).

    Rows of `logits` are padded to a multiple of 16 elements, and the padding may be overwritten. A label that is
    out of range gives NaN.
    """
    tokens, classes = logits.shape
    block, warps = launch_settings(classes)
    if class_weight is not None and options.smoothing:  # A block of weights needs registers too.
        block = max(block // 2, 32 * warps * RUN.value)
    launch(
        cross_entropy_rows,
        tokens,
        *(logits, labels, class_weight, upstream, losses, logits.stride(0), classes),
        *(options.ignore_index, options.smoothing, options.scale, options.softcap, gain or 0.0),
        warps=warps,
        stages=1,
        GRADIENT=gain is not None,
        SMOOTHED=options.smoothing != 0,
        SCALED=options.scale != 1,
        CAPPED=options.softcap != 0,
        RAGGED=classes % RUN.value != 0,
        BLOCK=block,
    )
