"""Finishes a packed step. Its lazy logits and its key-value cache are completed by a second pass, if they are read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from distfuse.capture.packing.blocks import PackedBlocks
from distfuse.capture.packing.chain import Chain
from distfuse.capture.packing.layout import Flags
from distfuse.capture.packing.second_pass import SecondPass
from distfuse.internals.torch_api import alias
from distfuse.mesh.calls import postpone

if TYPE_CHECKING:
    from distfuse.capture.step import Step

LOGITS_READ = "its logits are read: for a loss that ignores padding, pass padding='skip' to distfuse.jit"
CACHE_READ = "its key-value cache is read"


def postponed(
    step: Step,
    chain: Chain,
    packed: PackedBlocks,
    args: Sequence[Any],
    values: Sequence[Any],
    results: Sequence[Any],
    hiddens: Sequence[int],
    hidden: Tensor,
    live: Flags,
    rewind: Callable[[], object],
    on_need: Callable[[str], None],
    wholes: Sequence[Tensor],
) -> tuple[Sequence[Any], Callable[[], None] | None]:
    """The step's outputs, and what fills the cache among them. The results at `hiddens` are wrong at dead tokens."""
    finish = step.graph.finish
    if not hiddens and not chain.cached:
        return finish.forward(*args, *results), None
    lasting = [n for n in chain.lasting if isinstance(values[n], Tensor)]
    sizes = [None if isinstance(x, Tensor) else x for x in values]

    def padded(tensors: Sequence[Tensor]) -> list[Tensor]:
        own = [*map(dict(zip(lasting, tensors)).get, range(len(sizes)), sizes)]
        last, cache = packed.padded([own[n] for n in chain.inputs], tensors[len(lasting) :])
        return [last, *(chain.to_heads.forward(step.call_part, *own, last) if hiddens else ()), *cache]

    kept = [values[n].clone() if values[n].is_inference() else values[n] for n in lasting]  # Those have no version.
    second = SecondPass(padded, [*kept, *packed.weights], rewind, hidden, live, packed.has_halves, on_need, wholes)
    blanks = second.attach([*(results[n] for n in hiddens), *packed.blank_cache(hidden)])
    results = list(results)
    for number, (n, blank) in enumerate(zip([*hiddens, *chain.cached], blanks)):
        results[n] = blank
        if n in hiddens:
            postpone(blank, _filler(second, number, alias(blank)))
    outputs = finish.forward(*args, *results)
    if not chain.cached:
        return outputs, None

    def fill_cache() -> None:
        made = dict(zip(chain.cached, second.results(CACHE_READ)[len(hiddens) :]))
        with torch.inference_mode(False), torch.no_grad():
            for old, new in zip(blank_outputs, chain.to_cache.forward(*given, *map(made.get, range(total)))):
                old.data = new

    # It must not keep the loss or the logits alive.
    blank_outputs, total, given = [outputs[n] for n in chain.cache_outputs], len(results), sizes[: len(args)]
    return outputs, fill_cache


def _filler(second: SecondPass, number: int, hidden: Tensor) -> Callable[[], None]:
    """The loss's backward pass may still need the live tokens' values, as they are."""
    pending = [hidden]

    def fill() -> None:
        if pending:
            complete = second.results(LOGITS_READ)[number]
            with torch.inference_mode(False), torch.no_grad():
                hidden.copy_(hidden.where(torch.from_numpy(second.live[..., None]).to(hidden.device), complete))
            pending.clear()

    return fill
