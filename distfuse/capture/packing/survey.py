"""Brings to the host, in one copy, what the layout of a batch depends on: its masks, labels and tokens."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from distfuse.capture.packing.chain import Stack
from distfuse.capture.packing.layout import Flags, Integers, Sight, live_tokens
from distfuse.capture.packing.reading import Scores
from distfuse.compile import ops, tensors
from distfuse.compile.extents import symbol
from distfuse.compile.ir import Graph, TensorType
from distfuse.compile.pipeline import compile_graph
from distfuse.compile.runtime.executable import Executable
from distfuse.compile.target import Target, target_for
from distfuse.internals.torch_api import on_device, without_autocast


@dataclass(frozen=True)
class Batch:
    """Rows with equal `keys` may share tokens. If it `gives_zeros`, those stand for the tokens that are not `live`."""

    sights: Sequence[Sight]
    live: Flags
    keys: Sequence[Integers]
    labels: Sequence[Integers]
    gives_zeros: bool


def survey_batch(
    stack: Stack,
    inputs: Sequence[Any],
    args: Sequence[Any],
    scores: Scores | None,
    keys: Sequence[int],
    kept: Tensor | None,
) -> Batch | str:
    """Or why it cannot be packed. Wanted are the tokens that `scores` read, and those where `kept` is not 0."""
    (rows, length, _), masks = inputs[0].shape, [inputs[slot] for slot in stack.masks if slot]
    if any(mask.shape not in ((n, 1, length, length) for n in (1, rows)) for mask in masks):
        return "its mask is not square"
    if kept is not None and kept.shape != (rows, length):
        return "its blocks get other tokens than those of its attention_mask"
    labels = scores.labels.forward(*args) if scores else ()
    tokens = [args[n] for n in keys if rows > 1 and args[n].shape == (rows, length)]
    found = iter(survey(masks, [*labels, *tokens, *([] if kept is None else [kept.bool()])], inputs[0].device))
    sights = [
        sight_of(next(found), rows, inputs[slot].is_floating_point()) if slot else Sight.causal(rows, length)
        for slot in stack.masks
    ]
    if len(known := [sight for sight in sights if sight]) < len(sights):
        return "its mask is a bias, or shows a key to queries that are not next to each other"
    labels, tokens = ([next(found) for _ in each] for each in (labels, tokens))
    wanted = scores.scored(labels, rows, length) if scores else np.full((rows, length), kept is None)
    live = live_tokens(wanted if kept is None else wanted | (next(found) != 0), known)
    if any(sight.additive and sight.blinds_one_of(live) for sight in known):
        return "a position that is read sees no key, and an additive mask then shows it all of them"
    shares = tokens and all(sight.is_causal() for sight in known)
    return Batch(known, live, [*tokens, *(sight.limit for sight in known)] if shares else [], labels, kept is not None)


def survey(masks: Sequence[Tensor], others: Sequence[Tensor], device: torch.device) -> list[Integers]:
    """For each mask, what `sight_of` takes. Then the other tensors, which hold integers."""
    with torch.no_grad(), without_autocast(), on_device(device):
        parts = [*map(_summary, masks), *(x.to(device, torch.int64) for x in others)]
        if not parts:
            return []
        flat = torch.cat([x.flatten() for x in parts]).cpu().numpy()
    ends = itertools.accumulate(x.numel() for x in parts)
    return [flat[end - x.numel() : end].reshape(x.shape) for x, end in zip(parts, ends)]


def sight_of(summary: Integers, rows: int, additive: bool) -> Sight | None:
    """None if a key's queries are not one run, or the mask adds other numbers than zero to their scores."""
    first, limit, plain = summary if summary.shape[1] == rows else summary.repeat(rows, 1)
    first = np.minimum(first, limit)
    return Sight(first, limit, additive) if (plain == limit - first).all() else None


def _summary(mask: Tensor) -> Tensor:
    matrices = (mask if mask.stride(0) else mask[:1]).contiguous()
    sizes = [len(matrices), matrices.shape[3]]
    return _summarizer(mask.dtype, mask.device, target_for(mask.device)).run([matrices], sizes)[0]


@functools.cache
def _summarizer(dtype: torch.dtype, device: torch.device, target: Target) -> Executable:
    """For each key: the first query that sees it, the one after the last, and how many see it without a bias."""
    shape = symbol("s0", 8), 1, (length := symbol("s1", 512)), length
    mask = seen = plain = ops.input_(TensorType(shape, dtype), tensors.dense_strides(shape))
    if dtype != torch.bool:
        seen = tensors.apply("not", tensors.apply("le", mask, torch.finfo(dtype).min))
        plain = tensors.apply("eq", mask, 0)
    queries = tensors.to(tensors.positions(shape, 2), torch.int32)
    columns = (
        tensors.reduce(tensors.where(seen, queries, length), "min", [2]),
        tensors.reduce(tensors.where(seen, tensors.add(queries, 1), 0), "max", [2]),
        tensors.reduce(plain, "sum", [2]),
    )
    joined = ops.cat(*(tensors.view(tensors.to(x, torch.int64), (1, shape[0], length)) for x in columns), dim=0)
    graph = Graph.of([mask], [ops.store(joined, strides=tensors.dense_strides(joined.shape))], ["s0", "s1"])
    return Executable(compile_graph(graph, target)[0].forward, device)
