"""Cross-entropy on rows of logits that are too long for registers, with an online softmax.

`cross_entropy` works on a head's scratch memory, and overwrites each row with its gradient. `softmax_statistics` only
reads logits that belong to someone else, in whatever alignment they have.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from distfuse.internals.torch_api import reinterpret
from distfuse.kernels import prelude as P
from distfuse.kernels.launch import launch, next_power_of_2
from distfuse.kernels.signature import int64x16

# A thread owns runs of this many logits and their running maximum, so the loops share nothing between threads.
RUN = tl.constexpr(8)
# Where a maximum starts: finite, so that logits of -inf give no NaN.
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


@dataclass(frozen=True)
class LossOptions:
    """The loss is `F.cross_entropy` of `scale * logits`, soft-capped unless `softcap` is zero."""

    ignore_index: int
    smoothing: float
    scale: float
    softcap: float


@triton.jit
def _load_runs(row: tl.tensor, first: tl.tensor, classes: tl.tensor) -> tl.tensor:
    """`first` holds the first column of each run. A run that starts in the row must end in memory."""
    return tl.load(row + first + tl.arange(0, RUN)[None, :], first < classes)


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
def _scan(
    row: tl.tensor,
    class_weight: tl.tensor,
    skipped: tl.tensor,
    classes: tl.tensor,
    pivot: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    SMOOTHED: tl.constexpr,
    SCALED: tl.constexpr,
    CAPPED: tl.constexpr,
    RAGGED: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """One pass over the classes after `skipped`. Gives columns of parts of four totals.

    They are the maximum, the sum of `exp(z - maximum)`, and if `SMOOTHED` the sums of `w` and `w * (z - pivot)`.
    """
    runs = tl.arange(0, BLOCK // RUN)[:, None] * RUN
    within = tl.arange(0, RUN)[None, :]
    tops = tl.full((BLOCK // RUN, 1), LOWEST, tl.float32)
    sums = tl.zeros_like(tops)
    weight_sums = tl.zeros_like(tops)
    logit_sums = tl.zeros_like(tops)
    # Stages copy blocks to shared memory ahead of their use. ptxas would move a plain early load down to its user.
    for block in tl.range(tl.cdiv(classes, BLOCK), num_stages=STAGES):
        first = block * BLOCK + runs
        z = _transform(_load_runs(row, first, classes), scale, softcap, SCALED, CAPPED)
        inside = (first + within if RAGGED else first) < classes
        if SMOOTHED:
            weights = tl.where(inside, tl.full(z.shape, 1, tl.float32), 0.0)
            if class_weight is not None:
                weights = tl.load(class_weight + skipped + first + within, inside, 0.0)
            weight_sums += tl.sum(weights, 1, keep_dims=True)
            logit_sums += tl.sum(tl.where(inside, weights * (z - pivot), 0.0), 1, keep_dims=True)
        if RAGGED:
            z = tl.where(inside, z, float("-inf"))
        raised = tl.maximum(tops, tl.max(z, 1, keep_dims=True))
        added = tl.sum(tl.exp2((z - raised) * P.LOG2_E), 1, keep_dims=True)
        sums = tl.where(first < classes, sums * tl.exp2((tops - raised) * P.LOG2_E) + added, sums)
        tops = tl.where(first < classes, raised, tops)
    return tops, sums, weight_sums, logit_sums


@triton.jit
def _total(column: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(column, 0), 0)


@triton.jit
def _slope(z: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """The soft cap's derivative, from its result."""
    squashed = z * (1 / softcap)
    return 1 - squashed * squashed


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
    STAGES: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    row = logits + token * stride
    runs = tl.arange(0, BLOCK // RUN)[:, None] * RUN
    within = tl.arange(0, RUN)[None, :]
    blocks = tl.cdiv(classes, BLOCK)
    label = tl.load(labels + token)
    if label == ignore_index:
        tl.store(losses + token, 0.0)
        if GRADIENT:
            zeros = tl.zeros((BLOCK // RUN, RUN), logits.dtype.element_ty)
            for block in range(blocks):
                tl.store(row + block * BLOCK + runs + within, zeros, block * BLOCK + runs < classes)
        return

    known = (label >= 0) & (label < classes)
    target = tl.where(known, label, 0).to(tl.int32)
    picked = _transform(tl.load(row + target), scale, softcap, SCALED, CAPPED)
    on_target = tl.where(known, 1 - smoothing, float("nan"))
    target_weight = 1.0
    if class_weight is not None:
        target_weight = tl.load(class_weight + target)
        on_target *= target_weight
    tops, sums, weight_sums, logit_sums = _scan(
        row, class_weight, 0, classes, picked, scale, softcap, SMOOTHED, SCALED, CAPPED, RAGGED, BLOCK, STAGES
    )
    top = tl.max(tl.max(tops, 0), 0)
    total = _total(sums * tl.exp2((tops - top) * P.LOG2_E))
    per_class = smoothing / classes
    mass = on_target
    if SMOOTHED:
        mass += per_class * _total(weight_sums)
    loss = mass * (top - picked + P.log(total))
    if SMOOTHED:
        loss -= per_class * _total(logit_sums)
    tl.store(losses + token, loss)

    if GRADIENT:
        if upstream is not None:
            gain *= tl.load(upstream + token)
        share = gain * mass / total
        # The way back starts with the blocks read last, which are the likeliest to be in L2 still.
        for block in tl.range(blocks, num_stages=STAGES):
            first = (blocks - 1 - block) * BLOCK + runs
            z = _transform(_load_runs(row, first, classes), scale, softcap, SCALED, CAPPED)
            gradient = tl.exp2((z - top) * P.LOG2_E) * share
            if SMOOTHED:
                if class_weight is not None:
                    inside = (first + within if RAGGED else first) < classes
                    gradient -= gain * per_class * tl.load(class_weight + first + within, inside, 0.0)
                else:
                    gradient -= gain * per_class
            if CAPPED:
                gradient *= _slope(z, softcap)
            narrowed = P.narrow(gradient, logits.dtype.element_ty)
            tl.store(row + first + within, narrowed, first < classes, eviction_policy="evict_first")

        # The label's own element is written again, which saves asking of every other whether it is that one.
        own = tl.exp2((picked - top) * P.LOG2_E) * share - gain * on_target
        if SMOOTHED:
            own -= gain * per_class * target_weight
        if CAPPED:
            own *= _slope(picked, softcap)
        tl.debug_barrier()
        tl.store(row + target, P.narrow(own, logits.dtype.element_ty))


@triton.jit
def softmax_statistics_rows(
    memory: tl.tensor,
    class_weight: tl.tensor,
    maxima: tl.tensor,
    log_sums: tl.tensor,
    spreads: tl.tensor,
    offset: tl.int64,
    outer_stride: tl.int64,
    inner_stride: tl.int64,
    length: tl.int32,
    classes: tl.int32,
    scale: tl.float32,
    softcap: tl.float32,
    SCALED: tl.constexpr,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    start = offset + token // length * outer_stride + token % length * inner_stride
    # The row's body starts and ends at multiples of a run. Fewer than a run of logits lie on either side of it.
    aligned = (start + RUN - 1) // RUN * RUN
    before = tl.minimum((aligned - start).to(tl.int32), classes)
    body = (classes - before) // RUN * RUN
    edges = tl.arange(0, 2 * RUN)
    edges = tl.where(edges < before, edges, edges + body)
    edge = _transform(tl.load(memory + start + edges, edges < classes), scale, softcap, SCALED, CAPPED)

    SMOOTHED: tl.constexpr = spreads is not None
    pivot = 0.0
    if SMOOTHED:  # Any logit will do to keep the sum small.
        pivot = _transform(tl.load(memory + start), scale, softcap, SCALED, CAPPED)
        pivot = tl.where(tl.abs(pivot) < 1e6, pivot, 0.0)
    tops, sums, weight_sums, logit_sums = _scan(
        memory + aligned,
        class_weight,
        before,
        body,
        pivot,
        scale,
        softcap,
        SMOOTHED,
        SCALED,
        CAPPED,
        False,
        BLOCK,
        STAGES,
    )
    visible = tl.where(edges < classes, edge, float("-inf"))
    top = tl.maximum(tl.max(tl.max(tops, 0), 0), tl.max(visible, 0))
    total = _total(sums * tl.exp2((tops - top) * P.LOG2_E)) + tl.sum(tl.exp2((visible - top) * P.LOG2_E), 0)
    tl.store(maxima + token, top)
    tl.store(log_sums + token, P.log(total))
    if SMOOTHED:
        weights = tl.where(edges < classes, 1.0, 0.0)
        if class_weight is not None:
            weights = tl.load(class_weight + edges, edges < classes, 0.0)
        spread = _total(logit_sums) + tl.sum(tl.where(edges < classes, weights * (edge - pivot), 0.0), 0)
        tl.store(spreads + token, spread + (pivot - top) * (_total(weight_sums) + tl.sum(weights, 0)))


def launch_settings(logits: torch.Tensor, reads_twice: bool, weighted: bool) -> dict[str, int]:
    """A thread takes 32 bytes of each block, and three blocks are under way in at most 96 KiB of shared memory.

    A long row that is read twice gets a whole multiprocessor, so that all rows in flight fit in L2.
    """
    size = logits.element_size()
    block = min(max(512, next_power_of_2(logits.shape[-1])), (2**15 if reads_twice else 2**14) // size)
    warps = block * size // (32 * 32)
    if weighted:  # A block of weights needs room too.
        return {"warps": warps, "BLOCK": 32 * warps * RUN.value, "STAGES": 1}
    blocks = -(-logits.shape[-1] // block)
    # Triton has one block under way for each stage but the last.
    return {"warps": warps, "BLOCK": block, "STAGES": 1 + min(3, blocks) if blocks > 1 else 1}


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
    launch(
        cross_entropy_rows,
        tokens,
        *(logits, labels, class_weight, upstream, losses, logits.stride(0), classes),
        *(options.ignore_index, options.smoothing, options.scale, options.softcap, gain or 0.0),
        stages=1,
        GRADIENT=gain is not None,
        SMOOTHED=options.smoothing != 0,
        SCALED=options.scale != 1,
        CAPPED=options.softcap != 0,
        RAGGED=classes % RUN.value != 0,
        **launch_settings(logits, gain is not None, class_weight is not None and options.smoothing != 0),
    )


def softmax_statistics(
    logits: torch.Tensor, class_weight: torch.Tensor | None, scale: float, softcap: float, spread: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """For each row of z: its maximum m, `log(sum(exp(z - m)))` and, with `spread`, `sum(class_weight * (z - m))`.

    z is `logits`, scaled and capped as in `LossOptions`. They are [sequences, length, classes] with contiguous rows.
    """
    sequences, length, classes = logits.shape
    maxima, log_sums, *spreads = (logits.new_empty(sequences, length, dtype=torch.float32) for _ in range(2 + spread))
    offset = logits.data_ptr() % 16 // logits.element_size()
    if offset > logits.storage_offset():
        logits, offset = logits.clone(memory_format=torch.contiguous_format), 0
    class_weight = class_weight if spread else None
    results = maxima, log_sums, spreads[0] if spread else None
    if maxima.numel():
        launch(
            softmax_statistics_rows,
            sequences * length,
            *(reinterpret(logits, (1,), (1,), -offset), class_weight, *results),
            *(offset, *logits.stride()[:2], length, classes, scale, softcap),
            stages=1,
            SCALED=scale != 1,
            CAPPED=softcap != 0,
            **launch_settings(logits, False, class_weight is not None),
        )
    return results
