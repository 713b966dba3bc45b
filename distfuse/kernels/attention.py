"""Block-sparse flash attention under any mask: forward, and a deterministic backward without atomics.

A program owns a strip of rows of the score matrix and visits the tiles that `mask_tiles` lists for it. Strides are
passed in units of 8 elements, which tells the compiler that every row starts on 16 bytes.

`bias` is an additive mask. `CAP`, `added`, `sinks` and `DROPOUT` are the fields of `sparse_attention.Modifiers`.
"""

import triton
import triton.language as tl

from distfuse.kernels import hashing
from distfuse.kernels import prelude as P
from distfuse.kernels.mask_tiles import WORD

STRIDE_UNIT = tl.constexpr(8)

# Additive masks and row statistics are padded to a multiple of this, so that any tile of them can be loaded whole.
PADDING = tl.constexpr(128)

LN_2 = tl.constexpr(0.6931471805599453)

# Below the first, adding a score to a float32 entry changes nothing. Such entries are moved to the second: a power of
# two survives the changes of logarithm base exactly, where `finfo.min` would overflow.
ABSORBING, ABSORBED = tl.constexpr(-(2.0**28)), tl.constexpr(-(2.0**40))


@triton.jit
def _load_rows(
    matrix: tl.tensor,
    stride: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """`ROWS` rows of one head from row `start`, zero beyond `count` rows and `SIZE` columns."""
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    inside = rows < count - start
    if SIZE != WIDTH:
        inside &= columns < SIZE
    first = matrix + start.to(tl.int64) * stride * STRIDE_UNIT
    return tl.load(first + (rows * stride * STRIDE_UNIT + columns), inside, 0.0)


@triton.jit
def _store_rows(
    tensor: tl.tensor,
    values: tl.tensor,
    batch: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    heads: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    """Into a dense [batch, count, heads, SIZE] tensor."""
    rows, columns = tl.arange(0, values.shape[0])[:, None], tl.arange(0, values.shape[1])[None, :]
    first = tensor + ((batch.to(tl.int64) * count + start) * heads + head) * SIZE
    narrowed = P.narrow(values, tensor.dtype.element_ty)
    tl.store(first + (rows * heads * SIZE + columns), narrowed, (rows < count - start) & (columns < SIZE))


@triton.jit
def _place(batches: tl.tensor, heads: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's batch, head and rank among strips. Strips vary slowest, so the longest can all start first."""
    program = tl.program_id(0)
    return program // heads % batches, program % heads, program // (heads * batches)


@triton.jit
def _mask_matrix(batch: tl.tensor, head: tl.tensor, mask_batches: tl.tensor, mask_heads: tl.tensor) -> tl.tensor:
    return (tl.minimum(batch, mask_batches - 1) * mask_heads + tl.minimum(head, mask_heads - 1)).to(tl.int64)


@triton.jit
def _positive(count: tl.tensor) -> tl.tensor:
    # A path around the loop would set its accumulators too, and ptxas then makes every matrix instruction wait.
    tl.assume(count > 0)
    return count


@triton.jit
def _capped(scores: tl.tensor, scale: tl.tensor, CAP: tl.constexpr, EXACT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Scores, and the factor that they still lack. With a cap they are a tanh, by a sigmoid unless `EXACT`."""
    if CAP == 0:
        return scores, scale * P.LOG2_E
    elif EXACT:
        return P.tanh(scores * (scale / CAP)), tl.full((), CAP * P.LOG2_E, tl.float32)
    else:
        return 2 * P.sigmoid(scores * (2 * scale / CAP)) - 1, tl.full((), CAP * P.LOG2_E, tl.float32)


@triton.jit
def _with_added(
    scores: tl.tensor,
    factor: tl.tensor,
    added: tl.tensor,
    at_query: tl.tensor,
    at_key: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    BY_KEY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`at_query` and `at_key` broadcast to the scores. `BY_KEY` says that all queries get the same."""
    if BY_KEY:
        term = tl.load(added + at_key * key_stride, at_key < keys, 0.0)
    else:
        term = tl.load(
            added + at_query * query_stride + at_key * key_stride, (at_query < queries) & (at_key < keys), 0.0
        )
    term = P.widen(term)
    term = tl.where((term < ABSORBING) & (term > float("-inf")), ABSORBED, term)
    return scores * factor + term * P.LOG2_E, tl.full((), 1, tl.float32)


@triton.jit
def _dropout(
    seed: tl.tensor, at_query: tl.tensor, at_key: tl.tensor, keys: tl.tensor, DROPOUT: tl.constexpr
) -> tl.tensor:
    """What it multiplies each weight by. `at_query` counts [batch, heads, queries]."""
    return tl.where(hashing.uniform(tl.load(seed), at_query * keys + at_key) >= DROPOUT, 1 / (1 - DROPOUT), 0.0)


@triton.jit
def _masked(
    scores: tl.tensor,
    factor: tl.tensor,
    entry: tl.tensor,
    bits: tl.tensor,
    bias: tl.tensor,
    matrix: tl.tensor,
    strip: tl.tensor,
    row_count: tl.tensor,
    column_count: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Scores under the mask, and what remains of `factor` to multiply them by, which then folds into an FMA."""
    ROWS: tl.constexpr = scores.shape[0]
    COLUMNS: tl.constexpr = scores.shape[1]
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    tile = entry >> 1
    if bias is None:
        if entry & 1:
            slot = (matrix * tl.cdiv(row_count, ROWS) + strip) * tl.cdiv(column_count, COLUMNS) + tile
            first = bits + slot * (COLUMNS // WORD * ROWS)
            words = tl.broadcast_to(tl.load(first + rows), (ROWS, COLUMNS))
            for word in tl.static_range(1, COLUMNS // WORD):
                words = tl.where(columns >= word * WORD, tl.load(first + word * ROWS + rows), words)
            scores = tl.where(words & (1 << columns % WORD) != 0, scores, float("-inf"))
        return scores, factor
    else:
        height = tl.cdiv(row_count, PADDING) * PADDING
        width = tl.cdiv(column_count, PADDING) * PADDING
        first = bias + (matrix * height + strip * ROWS) * width + tile * COLUMNS
        # Not under an `if`: the compiler would then compute the softmax twice, once in the layout of the load.
        added = tl.load(first + (rows * width + columns), entry & 1 != 0, 0.0)
        scores = scores * factor + added.to(tl.float32) * P.LOG2_E
        return scores, tl.full((), 1, tl.float32)


@triton.jit
def attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    shares: tl.tensor,
    sinks: tl.tensor,
    entries: tl.tensor,
    bits: tl.tensor,
    bias: tl.tensor,
    added: tl.tensor,
    seed: tl.tensor,
    q_batch: tl.int64,
    q_head: tl.int64,
    q_row: tl.int32,
    k_batch: tl.int64,
    k_head: tl.int64,
    k_row: tl.int32,
    v_batch: tl.int64,
    v_head: tl.int64,
    v_row: tl.int32,
    added_batch: tl.int64,
    added_head: tl.int64,
    added_query: tl.int64,
    added_key: tl.int64,
    batches: tl.int32,
    heads: tl.int32,
    queries: tl.int32,
    keys: tl.int32,
    mask_batches: tl.int32,
    mask_heads: tl.int32,
    scale: tl.float32,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDTH_V: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CAP: tl.constexpr,
    DROPOUT: tl.constexpr,
    BY_KEY: tl.constexpr,
) -> None:
    batch, head, rank = _place(batches, heads)
    strips = tl.cdiv(queries, ROWS)
    strip = strips - 1 - rank
    start = strip * ROWS
    matrix = _mask_matrix(batch, head, mask_batches, mask_heads)
    entries += (matrix * strips + strip) * (1 + tl.cdiv(keys, COLUMNS))
    k += (batch * k_batch + head // GROUP * k_head) * STRIDE_UNIT
    v += (batch * v_batch + head // GROUP * v_head) * STRIDE_UNIT
    query = _load_rows(q + (batch * q_batch + head * q_head) * STRIDE_UNIT, q_row, start, queries, ROWS, D, WIDTH)
    rows = start + tl.arange(0, ROWS)
    places = (batch * heads + head).to(tl.int64) * queries + rows

    top = tl.full((ROWS,), -1e30, tl.float32)  # Finite, so that a row that has seen no key yet gives no NaN.
    total = tl.zeros((ROWS,), tl.float32)
    result = tl.zeros((ROWS, WIDTH_V), tl.float32)
    for step in range(_positive(tl.load(entries))):
        entry = tl.load(entries + 1 + step)
        first = (entry >> 1) * COLUMNS
        key = _load_rows(k, k_row, first, keys, COLUMNS, D, WIDTH)
        value = _load_rows(v, v_row, first, keys, COLUMNS, DV, WIDTH_V)
        scores = P.dot(query, tl.trans(key), tl.zeros((ROWS, COLUMNS), tl.float32))
        capped, factor = _capped(scores, scale, CAP, key.dtype == tl.float32)
        scores, columns = capped, first + tl.arange(0, COLUMNS)[None, :]
        if added is not None:
            own = added + batch * added_batch + head * added_head
            scores, factor = _with_added(
                scores, factor, own, rows[:, None], columns, added_query, added_key, queries, keys, BY_KEY
            )
        scores, factor = _masked(scores, factor, entry, bits, bias, matrix, strip, queries, keys)
        raised = tl.maximum(top, tl.max(scores, 1) * factor)
        weights = tl.exp2(scores * factor - raised[:, None])
        decay = tl.exp2(top - raised)
        total = total * decay + tl.sum(weights, 1)
        if seed is not None:
            weights *= _dropout(seed, places[:, None], columns, keys, DROPOUT)
        result = P.dot(P.narrow(weights, value.dtype), value, result * decay[:, None])
        top = raised

    if sinks is not None:
        sink = tl.load(sinks + places, rows < queries, 0.0) * P.LOG2_E
        raised = tl.maximum(top, sink)
        total = total * tl.exp2(top - raised) + tl.exp2(sink - raised)
        result *= tl.exp2(top - raised)[:, None]
        top = raised
    blind = total == 0
    total = tl.where(blind, 1.0, total)
    _store_rows(out, result * (1 / total)[:, None], batch, head, start, queries, heads, DV)
    tl.store(lse + places, tl.where(blind, 0.0, (top + tl.log2(total)) * LN_2), rows < queries)
    if shares is not None:  # As `masks.Bias.share`.
        tl.store(shares + places, tl.where(top < ABSORBED, 1 / total, 1.0), rows < queries)


@triton.jit
def query_gradient(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    statistics: tl.tensor,
    dq: tl.tensor,
    d_added: tl.tensor,
    entries: tl.tensor,
    bits: tl.tensor,
    bias: tl.tensor,
    added: tl.tensor,
    seed: tl.tensor,
    q_batch: tl.int64,
    q_head: tl.int64,
    q_row: tl.int32,
    k_batch: tl.int64,
    k_head: tl.int64,
    k_row: tl.int32,
    v_batch: tl.int64,
    v_head: tl.int64,
    v_row: tl.int32,
    grad_batch: tl.int64,
    grad_head: tl.int64,
    grad_row: tl.int32,
    out_batch: tl.int64,
    out_head: tl.int64,
    out_row: tl.int32,
    added_batch: tl.int64,
    added_head: tl.int64,
    added_query: tl.int64,
    added_key: tl.int64,
    batches: tl.int32,
    heads: tl.int32,
    queries: tl.int32,
    keys: tl.int32,
    mask_batches: tl.int32,
    mask_heads: tl.int32,
    scale: tl.float32,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDTH_V: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CAP: tl.constexpr,
    DROPOUT: tl.constexpr,
    BY_KEY: tl.constexpr,
) -> None:
    """Also fills `statistics`, [batch, heads, padded queries, 2], for `key_gradients`."""
    batch, head, rank = _place(batches, heads)
    strips = tl.cdiv(queries, ROWS)
    strip = strips - 1 - rank
    start = strip * ROWS
    matrix = _mask_matrix(batch, head, mask_batches, mask_heads)
    entries += (matrix * strips + strip) * (1 + tl.cdiv(keys, COLUMNS))
    k += (batch * k_batch + head // GROUP * k_head) * STRIDE_UNIT
    v += (batch * v_batch + head // GROUP * v_head) * STRIDE_UNIT
    grad += (batch * grad_batch + head * grad_head) * STRIDE_UNIT
    out += (batch * out_batch + head * out_head) * STRIDE_UNIT
    query = _load_rows(q + (batch * q_batch + head * q_head) * STRIDE_UNIT, q_row, start, queries, ROWS, D, WIDTH)
    upstream = _load_rows(grad, grad_row, start, queries, ROWS, DV, WIDTH_V)
    mean = tl.sum(P.widen(upstream) * P.widen(_load_rows(out, out_row, start, queries, ROWS, DV, WIDTH_V)), 1)

    rows = start + tl.arange(0, ROWS)
    plane = (batch * heads + head).to(tl.int64)
    normaliser = tl.load(lse + plane * queries + rows, rows < queries, 0.0) * P.LOG2_E
    padded = tl.cdiv(queries, PADDING) * PADDING
    tl.store(statistics + (plane * padded + rows) * 2, normaliser)
    tl.store(statistics + (plane * padded + rows) * 2 + 1, mean)

    result = tl.zeros((ROWS, WIDTH), tl.float32)
    for step in range(_positive(tl.load(entries))):
        entry = tl.load(entries + 1 + step)
        first = (entry >> 1) * COLUMNS
        key = _load_rows(k, k_row, first, keys, COLUMNS, D, WIDTH)
        value = _load_rows(v, v_row, first, keys, COLUMNS, DV, WIDTH_V)
        scores = P.dot(query, tl.trans(key), tl.zeros((ROWS, COLUMNS), tl.float32))
        d_weights = P.dot(upstream, tl.trans(value), tl.zeros((ROWS, COLUMNS), tl.float32))
        capped, factor = _capped(scores, scale, CAP, key.dtype == tl.float32)
        scores, columns = capped, first + tl.arange(0, COLUMNS)[None, :]
        if added is not None:
            own = added + batch * added_batch + head * added_head
            scores, factor = _with_added(
                scores, factor, own, rows[:, None], columns, added_query, added_key, queries, keys, BY_KEY
            )
        scores, factor = _masked(scores, factor, entry, bits, bias, matrix, strip, queries, keys)
        if seed is not None:
            d_weights *= _dropout(seed, (plane * queries + rows)[:, None], columns, keys, DROPOUT)
        d_scores = tl.exp2(scores * factor - normaliser[:, None]) * (d_weights - mean[:, None])
        if d_added is not None:
            to = d_added + batch * added_batch + head * added_head + columns * added_key
            if BY_KEY:
                by_key = tl.sum(tl.where(rows[:, None] < queries, d_scores, 0.0), 0, keep_dims=True)
                tl.atomic_add(to, by_key, columns < keys, sem="relaxed")
            else:
                inside = (rows[:, None] < queries) & (columns < keys)
                tl.atomic_add(to + rows[:, None] * added_query, d_scores, inside, sem="relaxed")
        if CAP != 0:
            d_scores *= 1 - capped * capped
        result = P.dot(P.narrow(d_scores, key.dtype), key, result)
    _store_rows(dq, result * scale, batch, head, start, queries, heads, D)


@triton.jit
def key_gradients(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    grad: tl.tensor,
    statistics: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    entries: tl.tensor,
    bits: tl.tensor,
    bias: tl.tensor,
    added: tl.tensor,
    seed: tl.tensor,
    q_batch: tl.int64,
    q_head: tl.int64,
    q_row: tl.int32,
    k_batch: tl.int64,
    k_head: tl.int64,
    k_row: tl.int32,
    v_batch: tl.int64,
    v_head: tl.int64,
    v_row: tl.int32,
    grad_batch: tl.int64,
    grad_head: tl.int64,
    grad_row: tl.int32,
    added_batch: tl.int64,
    added_head: tl.int64,
    added_query: tl.int64,
    added_key: tl.int64,
    batches: tl.int32,
    heads: tl.int32,
    queries: tl.int32,
    keys: tl.int32,
    mask_batches: tl.int32,
    mask_heads: tl.int32,
    scale: tl.float32,
    parts: tl.int32,
    GROUP: tl.constexpr,
    SHARING: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    WIDTH: tl.constexpr,
    WIDTH_V: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CAP: tl.constexpr,
    DROPOUT: tl.constexpr,
    BY_KEY: tl.constexpr,
) -> None:
    """Works on transposed scores, summing over a group's heads, of which `SHARING` in a row have the same mask.

    Those are dealt out to `parts` programs, a divisor of `SHARING`, and each stores its sums as a head of its own.
    Either of `dk` and `dv` may be None, for heads too wide to hold both in registers.
    """
    results = heads // GROUP * parts
    batch, result, strip = _place(batches, results)
    group, part = result // parts, result % parts
    start = strip * ROWS
    q += batch * q_batch * STRIDE_UNIT
    grad += batch * grad_batch * STRIDE_UNIT
    key = _load_rows(k + (batch * k_batch + group * k_head) * STRIDE_UNIT, k_row, start, keys, ROWS, D, WIDTH)
    value = _load_rows(v + (batch * v_batch + group * v_head) * STRIDE_UNIT, v_row, start, keys, ROWS, DV, WIDTH_V)
    padded = tl.cdiv(queries, PADDING) * PADDING

    # Starting both products together hides latency, where there are registers for it.
    EARLY: tl.constexpr = WIDTH <= 64 and WIDTH_V <= 64
    d_key = tl.zeros((ROWS, WIDTH), tl.float32)
    d_value = tl.zeros((ROWS, WIDTH_V), tl.float32)
    for member in range(0, GROUP, SHARING):
        matrix = _mask_matrix(batch, group * GROUP + member, mask_batches, mask_heads)
        listed = entries + (matrix * tl.cdiv(keys, ROWS) + strip) * (1 + tl.cdiv(queries, COLUMNS))
        count = tl.load(listed)
        for turn in range(_positive(count * (SHARING // parts))):
            step = turn * parts + part
            # From the last tile back: under a causal mask all strips then read the same queries at the same time.
            entry = tl.load(listed + count - step // SHARING)
            head = group * GROUP + member + step % SHARING
            first = (entry >> 1) * COLUMNS
            query = _load_rows(q + head * q_head * STRIDE_UNIT, q_row, first, queries, COLUMNS, D, WIDTH)
            upstream = _load_rows(grad + head * grad_head * STRIDE_UNIT, grad_row, first, queries, COLUMNS, DV, WIDTH_V)
            own = statistics + ((batch * heads + head).to(tl.int64) * padded + first) * 2
            normaliser, mean = tl.split(tl.load(own + tl.arange(0, COLUMNS)[:, None] * 2 + tl.arange(0, 2)[None, :]))
            scores = P.dot(key, tl.trans(query), tl.zeros((ROWS, COLUMNS), tl.float32))
            if dk is not None and EARLY:
                d_weights = P.dot(value, tl.trans(upstream), tl.zeros((ROWS, COLUMNS), tl.float32))
            capped, factor = _capped(scores, scale, CAP, key.dtype == tl.float32)
            scores, rows, columns = capped, start + tl.arange(0, ROWS)[:, None], first + tl.arange(0, COLUMNS)[None, :]
            if added is not None:
                of_head = added + batch * added_batch + head * added_head
                scores, factor = _with_added(
                    scores, factor, of_head, columns, rows, added_query, added_key, queries, keys, BY_KEY
                )
            scores, factor = _masked(scores, factor, entry, bits, bias, matrix, strip, keys, queries)
            weights = tl.exp2(scores * factor - normaliser[None, :])
            kept = 1.0
            if seed is not None:
                kept = _dropout(seed, (batch * heads + head).to(tl.int64) * queries + columns, rows, keys, DROPOUT)
            if dv is not None:
                d_value = P.dot(P.narrow(weights * kept, upstream.dtype), upstream, d_value)
            if dk is not None:
                if not EARLY:
                    d_weights = P.dot(value, tl.trans(upstream), tl.zeros((ROWS, COLUMNS), tl.float32))
                d_scores = weights * (d_weights * kept - mean[None, :])
                if CAP != 0:
                    d_scores *= 1 - capped * capped
                d_key = P.dot(P.narrow(d_scores, query.dtype), query, d_key)
    if dk is not None:
        _store_rows(dk, d_key * scale, batch, result, start, keys, results, D)
    if dv is not None:
        _store_rows(dv, d_value, batch, result, start, keys, results, DV)
