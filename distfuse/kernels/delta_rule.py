"""The gated delta rule in chunks of tokens. `compile/library/delta_rule.py` defines it.

For one chunk, with the state S that it starts from, and products of the tokens' decays in `rise` (up to each token),
`fall` (after each) and D (between two):

    U = (I + A)^-1 beta (V - rise K S),  where A is the part below the diagonal of beta (K K^T) D
    O = rise Q S + ((Q K^T) D) U
    S <- rise[-1] S + K^T (fall U)

Only the last line is sequential. States are held transposed, so no product has more than 32 rows. That keeps all of
them off Hopper's warp-group instructions, for which Triton 3.4 to 3.7 miscompile transposed results.

Tensors are dense [batch, length, heads, size], and `log_decay` and `beta` are float32 [batch, length, heads].
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from distfuse.kernels import prelude as P
from distfuse.kernels.launch import cdiv, launch, next_power_of_2

CHUNK = tl.constexpr(32)
LEVELS = tl.constexpr(5)  # Of halving a chunk.
TILE = tl.constexpr(32)  # Of a head of values.
LARGEST_HEAD = 256


@triton.jit
def _tokens(sequence: tl.tensor, chunk: tl.tensor, length: tl.tensor, heads: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A chunk's places in [batch, length, heads], and which of them exist. `sequence` counts [batch, heads]."""
    tokens = chunk * CHUNK + tl.arange(0, CHUNK)
    return ((sequence // heads).to(tl.int64) * length + tokens) * heads + sequence % heads, tokens < length


@triton.jit
def _load(x: tl.tensor, places: tl.tensor, real: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(x + places[:, None] * SIZE + columns[None, :], real[:, None] & (columns[None, :] < SIZE), 0.0)


@triton.jit
def _store(
    x: tl.tensor, values: tl.tensor, places: tl.tensor, real: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr
) -> None:
    inside = real[:, None] & (columns[None, :] < SIZE)
    tl.store(x + places[:, None] * SIZE + columns[None, :], P.narrow(values, x.dtype.element_ty), inside)


@triton.jit
def _load_transposed(
    x: tl.tensor, places: tl.tensor, real: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    return tl.load(x + places[None, :] * SIZE + columns[:, None], real[None, :] & (columns[:, None] < SIZE), 0.0)


@triton.jit
def _store_transposed(
    x: tl.tensor, values: tl.tensor, places: tl.tensor, real: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr
) -> None:
    inside = real[None, :] & (columns[:, None] < SIZE)
    tl.store(x + places[None, :] * SIZE + columns[:, None], P.narrow(values, x.dtype.element_ty), inside)


@triton.jit
def _square(number: tl.tensor) -> tl.tensor:
    """The offsets of a chunk's matrix of tokens by tokens."""
    return number * (CHUNK * CHUNK) + (tl.arange(0, CHUNK)[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :])


@triton.jit
def _times(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return P.dot(P.narrow(a, b.dtype), b, tl.zeros((a.shape[0], b.shape[1]), tl.float32))


@triton.jit
def _decays(logs: tl.tensor) -> tl.tensor:
    """From each token, a column, to each later one. As sums: differences of sums would cancel, and fail on -inf."""
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    return tl.where(rows >= columns, tl.exp(tl.cumsum(tl.where(rows > columns, logs[:, None], 0.0), 0)), 0.0)


@triton.jit
def solve_chunks(
    q: tl.tensor,
    k: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    inverses: tl.tensor,
    scores: tl.tensor,
    rises: tl.tensor,
    falls: tl.tensor,
    length: tl.int32,
    heads: tl.int32,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """All of a chunk that does not depend on the state."""
    number, chunks = tl.program_id(0), tl.cdiv(length, CHUNK)
    places, real = _tokens(number // chunks, number % chunks, length, heads)
    query, key = _load(q, places, real, tl.arange(0, WIDTH), K), _load(k, places, real, tl.arange(0, WIDTH), K)
    logs = tl.load(log_decay + places, real, 0.0)
    decays = _decays(logs)
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    own = number.to(tl.int64) * CHUNK + tl.arange(0, CHUNK)
    tl.store(rises + own, tl.exp(tl.cumsum(logs, 0)))
    tl.store(falls + own, tl.sum(tl.where(rows == CHUNK - 1, decays, 0.0), 0))
    square = _square(number.to(tl.int64))
    tl.store(scores + square, P.narrow(_times(query, tl.trans(key)) * decays, key.dtype))

    # The inverses of blocks on the diagonal give those of blocks twice as large.
    system = tl.where(rows > columns, _times(key, tl.trans(key)) * decays, 0.0)
    system *= tl.load(beta + places, real, 0.0)[:, None]
    inverse = tl.where(rows == columns, 1.0, tl.where((rows ^ columns) == 1, -system, 0.0))
    for level in range(1, LEVELS):
        inverse -= _times(_times(inverse, tl.where((rows ^ columns) >> level == 1, system, 0.0)), inverse)
    tl.store(inverses + square, P.narrow(inverse, key.dtype))


@triton.jit
def scan_states(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    beta: tl.tensor,
    inverses: tl.tensor,
    scores: tl.tensor,
    rises: tl.tensor,
    falls: tl.tensor,
    initial: tl.tensor,
    final: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    length: tl.int32,
    heads: tl.int32,
    K: tl.constexpr,
    V: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """With `states`, it stores each chunk's S there, and U in `out`. Else `out` gets O."""
    tiles: tl.constexpr = (V + TILE - 1) // TILE
    sequence, chunks = tl.program_id(0) // tiles, tl.cdiv(length, CHUNK)
    of_keys, of_values = tl.arange(0, WIDTH), tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    state = tl.zeros((TILE, WIDTH), tl.float32)
    if initial is not None:
        state = _load_transposed(initial, sequence.to(tl.int64) * K + of_keys, of_keys < K, of_values, V)
    for chunk in range(chunks):
        places, real = _tokens(sequence, chunk, length, heads)
        number = sequence.to(tl.int64) * chunks + chunk
        key = _load(k, places, real, of_keys, K)
        rise = tl.load(rises + number * CHUNK + tl.arange(0, CHUNK))[None, :]
        fall = tl.load(falls + number * CHUNK + tl.arange(0, CHUNK))[None, :]
        missing = P.widen(_load_transposed(v, places, real, of_values, V)) - rise * _times(state, tl.trans(key))
        missing *= tl.load(beta + places, real, 0.0)[None, :]
        update = _times(missing, tl.trans(tl.load(inverses + _square(number))))
        if states is None:
            result = rise * _times(state, tl.trans(_load(q, places, real, of_keys, K)))
            result = P.dot(P.narrow(update, key.dtype), tl.trans(tl.load(scores + _square(number))), result)
            _store_transposed(out, result, places, real, of_values, V)
        else:
            _store(states, state, number * V + of_values, of_values < V, of_keys, K)
            _store_transposed(out, update, places, real, of_values, V)
        state = P.dot(P.narrow(update * fall, key.dtype), key, state * tl.load(rises + number * CHUNK + CHUNK - 1))
    if final is not None:
        _store_transposed(final, state, sequence.to(tl.int64) * K + of_keys, of_keys < K, of_values, V)


@triton.jit
def scan_gradients(
    q: tl.tensor,
    k: tl.tensor,
    grad: tl.tensor,
    beta: tl.tensor,
    inverses: tl.tensor,
    scores: tl.tensor,
    rises: tl.tensor,
    falls: tl.tensor,
    d_final: tl.tensor,
    d_initial: tl.tensor,
    d_states: tl.tensor,
    d_missing: tl.tensor,
    length: tl.int32,
    heads: tl.int32,
    K: tl.constexpr,
    V: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """From the last chunk back: the gradients of the state that each leaves, and of `beta (V - rise K S)`."""
    tiles: tl.constexpr = (V + TILE - 1) // TILE
    sequence, chunks = tl.program_id(0) // tiles, tl.cdiv(length, CHUNK)
    of_keys, of_values = tl.arange(0, WIDTH), tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    d_state = tl.zeros((TILE, WIDTH), tl.float32)
    if d_final is not None:
        d_state = _load_transposed(d_final, sequence.to(tl.int64) * K + of_keys, of_keys < K, of_values, V)
    for step in range(chunks):
        places, real = _tokens(sequence, chunks - 1 - step, length, heads)
        number = sequence.to(tl.int64) * chunks + (chunks - 1 - step)
        key, upstream = _load(k, places, real, of_keys, K), _load_transposed(grad, places, real, of_values, V)
        rise = tl.load(rises + number * CHUNK + tl.arange(0, CHUNK))[None, :]
        fall = tl.load(falls + number * CHUNK + tl.arange(0, CHUNK))[None, :]
        _store(d_states, d_state, number * V + of_values, of_values < V, of_keys, K)
        d_update = P.dot(upstream, tl.load(scores + _square(number)), fall * _times(d_state, tl.trans(key)))
        solved = _times(d_update, tl.load(inverses + _square(number)))
        _store_transposed(d_missing, solved, places, real, of_values, V)
        d_state *= tl.load(rises + number * CHUNK + CHUNK - 1)
        d_state = P.dot(P.narrow(rise * P.widen(upstream), key.dtype), _load(q, places, real, of_keys, K), d_state)
        solved *= -rise * tl.load(beta + places, real, 0.0)[None, :]
        d_state = P.dot(P.narrow(solved, key.dtype), key, d_state)
    if d_initial is not None:
        _store_transposed(d_initial, d_state, sequence.to(tl.int64) * K + of_keys, of_keys < K, of_values, V)


@triton.jit
def chunk_gradients(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    log_decay: tl.tensor,
    beta: tl.tensor,
    grad: tl.tensor,
    rises: tl.tensor,
    falls: tl.tensor,
    states: tl.tensor,
    updates: tl.tensor,
    d_states: tl.tensor,
    d_missing: tl.tensor,
    dq: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    d_log_decay: tl.tensor,
    d_beta: tl.tensor,
    length: tl.int32,
    heads: tl.int32,
    K: tl.constexpr,
    V: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    chunks, number = tl.cdiv(length, CHUNK), tl.program_id(0).to(tl.int64)
    places, real = _tokens(tl.program_id(0) // chunks, tl.program_id(0) % chunks, length, heads)
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    rate = tl.load(beta + places, real, 0.0)

    d_scores, d_system = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    by_values = tl.zeros((CHUNK, TILE), tl.float32)
    for first in range(0, V, TILE):
        of_values = first + tl.arange(0, TILE)
        upstream, solved = _load(grad, places, real, of_values, V), _load(d_missing, places, real, of_values, V)
        update = _load(updates, places, real, of_values, V)
        d_scores, d_system = P.dot(upstream, tl.trans(update), d_scores), P.dot(solved, tl.trans(update), d_system)
        by_values += P.widen(solved) * P.widen(_load(v, places, real, of_values, V))
        _store(dv, rate[:, None] * P.widen(solved), places, real, of_values, V)
    decays = _decays(tl.load(log_decay + places, real, 0.0))
    d_scores *= decays
    d_system = tl.where(rows > columns, -d_system * decays, 0.0)
    of_queries, of_both = P.narrow(d_scores, k.dtype.element_ty), rate[:, None] * d_system
    of_both = P.narrow(of_both + tl.trans(of_both), k.dtype.element_ty)

    rise = tl.load(rises + number * CHUNK + tl.arange(0, CHUNK))[:, None]
    fall = tl.load(falls + number * CHUNK + tl.arange(0, CHUNK))[:, None]
    scores, system = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    d_rise, d_fall = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)
    by_reading, by_keeping = tl.zeros((CHUNK,), tl.float32), tl.zeros((TILE,), tl.float32)
    for start in range(0, K, WIDTH):
        of_keys = start + tl.arange(0, WIDTH)
        d_query, d_read = tl.zeros((CHUNK, WIDTH), tl.float32), tl.zeros((CHUNK, WIDTH), tl.float32)
        d_written, d_kept = tl.zeros((CHUNK, WIDTH), tl.float32), tl.zeros((TILE, WIDTH), tl.float32)
        for first in range(0, V, TILE):
            of_values = first + tl.arange(0, TILE)
            state = _load(states, number * V + of_values, of_values < V, of_keys, K)
            d_state = _load(d_states, number * V + of_values, of_values < V, of_keys, K)
            d_query = P.dot(_load(grad, places, real, of_values, V), state, d_query)
            d_read = P.dot(_load(d_missing, places, real, of_values, V), state, d_read)
            d_written = P.dot(_load(updates, places, real, of_values, V), d_state, d_written)
            d_kept += P.widen(state) * P.widen(d_state)
        query, key = _load(q, places, real, of_keys, K), _load(k, places, real, of_keys, K)
        d_query, d_read, d_written = d_query * rise, d_read * -rise, d_written * fall
        d_rise += tl.sum(d_query * P.widen(query), 1)
        d_fall += tl.sum(d_written * P.widen(key), 1)
        by_reading += tl.sum(d_read * P.widen(key), 1)
        by_keeping += tl.sum(d_kept, 1)
        _store(dq, P.dot(of_queries, key, d_query), places, real, of_keys, K)
        d_key = P.dot(tl.trans(of_queries), query, d_written + rate[:, None] * d_read)
        _store(dk, P.dot(of_both, key, d_key), places, real, of_keys, K)
        scores, system = P.dot(query, tl.trans(key), scores), P.dot(key, tl.trans(key), system)
    tl.store(d_beta + places, tl.sum(by_values, 1) + by_reading + tl.sum(d_system * system, 1), real)

    # A token's decay is a factor of all that passes from an earlier token to it or a later one.
    pairs = tl.cumsum(d_scores * scores + rate[:, None] * d_system * system, 0, reverse=True)
    passing = tl.where(rows > columns, pairs + d_fall[None, :], (d_rise + rate * by_reading)[None, :])
    d_logs = tl.sum(passing, 1) + tl.sum(by_keeping, 0) * tl.load(rises + number * CHUNK + CHUNK - 1)
    tl.store(d_log_decay + places, d_logs, real)


def forward(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, initial: Tensor | None, final: Tensor | None
) -> Tensor:
    """The output. States are float32 [batch, heads, size of keys, size of values], and `final` is filled if given."""
    out = torch.empty_like(v)
    _scan(scan_states, q, k, v, beta, *_solved(q, k, log_decay, beta), initial, final, None, out)
    return out


def backward(
    grad: Tensor,
    d_final: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    initial: Tensor | None,
) -> list[Tensor | None]:
    """The gradient of each operand. It computes the chunks' states again, which are four times as large as `v`."""
    (_, length, heads, size), solved = k.shape, _solved(q, k, log_decay, beta)
    states, d_states = (k.new_empty(len(solved[0]), v.shape[3], size) for _ in range(2))
    updates, d_missing = torch.empty_like(v), torch.empty_like(v)
    gradients = [torch.empty_like(x) for x in (q, k, v, log_decay, beta)]
    d_initial = None if initial is None else torch.empty_like(initial)
    _scan(scan_states, q, k, v, beta, *solved, initial, None, states, updates)
    _scan(scan_gradients, q, k, grad, beta, *solved, d_final, d_initial, d_states, d_missing)
    operands = q, k, v, log_decay, beta, grad, *solved[2:], states, updates, d_states, d_missing, *gradients
    sizes: dict[str, Any] = {"K": size, "V": v.shape[3], "WIDTH": 32}
    launch(chunk_gradients, len(states), *operands, length, heads, warps=4, stages=2, **sizes)
    return [*gradients, d_initial]


def _solved(q: Tensor, k: Tensor, log_decay: Tensor, beta: Tensor) -> list[Tensor]:
    batch, length, heads, _ = k.shape
    chunks, size = batch * heads * cdiv(length, CHUNK.value), CHUNK.value
    results = [*(k.new_empty(chunks, size, size) for _ in range(2)), *(beta.new_empty(chunks, size) for _ in range(2))]
    launch(solve_chunks, chunks, q, k, log_decay, beta, *results, length, heads, warps=4, stages=1, **_sizes(k))
    return results


def _scan(kernel: triton.JITFunction, q: Tensor, k: Tensor, v: Tensor, *others: Tensor | None) -> None:
    batch, length, heads, size = v.shape
    programs, stages = batch * heads * cdiv(size, TILE.value), 3 if k.itemsize * k.shape[3] <= 256 else 1
    launch(kernel, programs, q, k, v, *others, length, heads, warps=4, stages=stages, V=size, **_sizes(k))


def _sizes(k: Tensor) -> dict[str, Any]:
    return {"K": k.shape[3], "WIDTH": max(16, next_power_of_2(k.shape[3]))}
