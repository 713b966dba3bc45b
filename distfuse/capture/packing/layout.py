"""Which of a batch's tokens are computed, in which order, and which sees which. All of it is worked out on the host."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from distfuse.kernels.mask_tiles import SPAN_ROWS

SHORTEST_PREFIX = 32  # Sharing costs a wait for the GPU, which a few tokens of a chat template do not repay.
_MOST_ROUNDS = 8

Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Sight:
    """A mask, as [rows, length] for its keys: each is seen by the queries in `range(first, limit)` of its row.

    If it is `additive`, a query that sees no key attends to them all.
    """

    first: Integers
    limit: Integers
    additive: bool = False

    @staticmethod
    def causal(rows: int, length: int) -> Sight:
        return Sight(np.tile(np.arange(length), (rows, 1)), np.full((rows, length), length))

    def is_causal(self) -> bool:
        return bool(((self.first == np.arange(self.first.shape[1])) | (self.limit == 0)).all())

    def seen_by(self, queries: Flags) -> Flags:
        before, starts = _before(queries), np.arange(0, queries.size, queries.shape[1])[:, None]
        return before[starts + self.limit] > before[starts + self.first]

    def blinds_one_of(self, queries: Flags) -> bool:
        rows, length = queries.shape
        offsets, size = np.arange(rows)[:, None] * (length + 1), rows * (length + 1)
        opened, closed = (np.bincount((x + offsets).ravel(), minlength=size) for x in (self.first, self.limit))
        return bool((queries & ((opened - closed).cumsum().reshape(rows, -1)[:, :-1] == 0)).any())


def _before(flags: Flags) -> Integers:
    """How many are set before each place of the flattened batch, and in all."""
    counts = np.zeros(flags.size + 1, np.int64)
    np.cumsum(flags, out=counts[1:])
    return counts


def live_tokens(wanted: Flags, sights: Sequence[Sight]) -> Flags:
    """The tokens on which the wanted ones depend, through any number of layers."""
    live = wanted
    for _ in range(_MOST_ROUNDS):
        grown = functools.reduce(np.logical_or, (sight.seen_by(live) for sight in sights), live)
        if (grown == live).all():
            return live
        live = grown
    # Windows reach further in each round. So take all that is seen, up to the last live token if none looks ahead.
    seen = np.logical_or.reduce([sight.limit > 0 for sight in sights])
    if all(sight.is_causal() for sight in sights):
        seen &= np.logical_or.accumulate(live[:, ::-1], 1)[:, ::-1]
    return live | seen


@dataclass(frozen=True)
class Layout:
    """The packed row is a tree of prefixes in depth-first order, so all that follow a token stand right behind it.

    `order` lists the batch's rows as they are packed. The rest goes by that order: `owner` is the row that holds each
    token, unless no row shares any, and `kept` marks the tokens that are computed there.
    """

    live: Flags
    order: Integers
    owner: Integers | None
    kept: Flags
    tokens: int

    @staticmethod
    def of(live: Flags, keys: Sequence[Integers] = ()) -> Layout:
        """Rows share their leading tokens as far as all `keys` agree."""
        rows, length = live.shape
        if keys and len({row[:SHORTEST_PREFIX].tobytes() for row in keys[0]}) < rows:
            tokens, shared, columns = np.stack(keys, 2), np.zeros((rows, 1), np.int64), np.arange(length)
            order = np.array(sorted(range(rows), key=lambda row: tokens[row].tobytes()))
            shared[1:, 0] = np.logical_and.accumulate((tokens[order[1:]] == tokens[order[:-1]]).all(2), 1).sum(1)
            shared[(live[order] & (columns < shared)).sum(1) < SHORTEST_PREFIX] = 0
            if shared.any():
                owner = np.maximum.accumulate(np.arange(rows)[:, None] * (columns >= shared), 0)
                kept, (row, column) = np.zeros_like(live), live[order].nonzero()
                kept[owner[row, column], column] = True
                return Layout(live, order, owner, kept, int(kept.sum()))
        return Layout(live, np.arange(rows), None, live, int(np.count_nonzero(live)))

    def owners(self) -> Integers:
        """For each place in the flattened batch, the place whose token stands for it."""
        if self.owner is None:
            return np.arange(self.live.size)
        length = self.live.shape[1]
        return (self.order[self.owner] * length + np.arange(length))[self.order.argsort()].ravel()

    def table(self, sights: Sequence[Sight], size: int) -> NDArray[np.int32]:
        """For a row of `size`: its tokens' places, their columns, its spans for each sight, and each place's token.

        Fillers repeat the first token and see only themselves. Dead places name any token, but not all the same one.
        """
        (rows, length), (row, column), count, before = (
            self.kept.shape,
            self.kept.nonzero(),
            self.tokens,
            _before(self.kept),
        )
        table = np.empty((2 + SPAN_ROWS * len(sights)) * size + rows * length, np.int32)
        lines, sources = table[: -rows * length].reshape(-1, size), table[-rows * length :]
        places, bounds, fillers = (self.order * length)[row] + column, before[::length], np.arange(count, size)
        lines[0, :count], lines[0, count:], lines[1, :count], lines[1, count:] = places, places[0], column, column[0]
        if self.owner is None:
            low, found = bounds[row], before[:-1]
            end = high = bounds[1:][row]
        else:
            # Owners only grow down a column. The last row that a token leads to is the one before its owner changes.
            ends = np.append(self.owner[1:] != self.owner[:-1], np.ones((1, length), bool), 0)
            last = np.minimum.accumulate(np.where(ends, np.arange(rows)[:, None], rows)[::-1], 0)[::-1]
            end, low, high = bounds[last[row, column] + 1], bounds[self.owner[row, 0]], bounds[last[row, 0] + 1]
            found = before[self.owner * length + np.arange(length)][self.order.argsort()].ravel()
        for spans, sight in zip(lines[2:].reshape(-1, SPAN_ROWS, size), sights):
            real = before[row * length + sight.first.take(places)], end, sight.limit.take(places), column, low, high
            for line, of_tokens, of_fillers in zip(spans, real, (fillers, fillers + 1, 1, 0, fillers, fillers + 1)):
                line[:count], line[count:] = of_tokens, of_fillers
        sources[:] = np.where(self.live.ravel(), found, np.resize(np.arange(count), rows * length))
        return table
