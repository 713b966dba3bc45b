"""Keeps transformers' key-value caches out of a block's graph.

A block finds its place in the cache by its own number, and the places before it are already filled, so every block
would get a graph of its own. But an empty place only hands back what it is given. The block gets a stand-in that does
the same, and the real cache is updated after the graph has run.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from distfuse.capture.record import Record
from distfuse.internals.comptime_api import is_traced_attribute

_NUMBER = "layer_idx"


class _EmptyPlace:
    """A cache as one block sees it. Whatever else than its own place it asks for, it gets from the real cache."""

    def __init__(self, real: Any, number: int) -> None:
        self.real, self.number = real, number
        self.pending: tuple[Tensor, Tensor] | None = None
        self.settled = False

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if self.settled or self.pending is not None or not is_traced_attribute(_NUMBER, layer_idx):
            return self.settle().update(key_states, value_states, layer_idx, *args, **kwargs)
        self.pending = key_states, value_states
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        if self.settled or not is_traced_attribute(_NUMBER, layer_idx):
            return self.settle().get_seq_length(layer_idx)
        return 0 if self.pending is None else self.pending[0].shape[-2]

    def settle(self) -> Any:
        """The real cache, brought up to date."""
        if self.pending is not None:
            self.real.update(*self.pending, self.number)
        self.pending, self.settled = None, True
        return self.real

    def __getattr__(self, name: str) -> Any:
        return getattr(self.settle(), name)


class _UnsetFlag:
    """The same for an encoder-decoder cache's dictionary of which blocks have stored the encoder's keys."""

    def __init__(self, real: dict[int, bool], number: int) -> None:
        self.real, self.number = real, number
        self.pending: bool | None = None

    def get(self, layer_idx: int, default: Any = None) -> Any:
        if not is_traced_attribute(_NUMBER, layer_idx):
            return self.settle().get(layer_idx, default)
        return default if self.pending is None else self.pending

    def __setitem__(self, layer_idx: int, flag: bool) -> None:
        if is_traced_attribute(_NUMBER, layer_idx):
            self.pending = flag
        else:
            self.settle()[layer_idx] = flag

    def settle(self) -> dict[int, bool]:
        if self.pending is not None:
            self.real[self.number] = self.pending
        return self.real


def number_of(block: nn.Module) -> int | None:
    """The block's place in a cache, if it has just one."""
    numbers = {vars(part).get(_NUMBER) for part in block.modules()} - {None}
    return numbers.pop() if len(numbers) == 1 else None


class WithoutCache:
    """Calls a block's `compiled` forward with a stand-in for an empty cache, and decodes with its `eager` one."""

    def __init__(
        self, compiled: Callable[..., Any], eager: Callable[..., Any], number: int | None, record: Record
    ) -> None:
        self.compiled, self.eager, self.number, self.record = compiled, eager, number, record

    def __call__(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        library = sys.modules.get("transformers.cache_utils")
        cache = next((x for x in (*args, *kwargs.values()) if isinstance(x, library.Cache)), None) if library else None
        if cache is None:
            return self.compiled(block, *args, **kwargs)
        stand_in, parts = _stand_in(cache, self.number, library)
        if not parts:
            if torch.is_grad_enabled():
                return self.compiled(block, *args, **kwargs)
            self.record.outside[f"{type(block).__name__} without gradients, on a filled or special cache"] = None
            return self.eager(block, *args, **kwargs)
        result = self.compiled(
            block,
            *(stand_in if x is cache else x for x in args),
            **{name: stand_in if x is cache else x for name, x in kwargs.items()},
        )
        for part in parts:
            part.settle()
        return tuple(cache if x is stand_in else x for x in result) if type(result) is tuple else result


def _stand_in(cache: Any, number: int | None, library: Any) -> tuple[Any, list[Any]]:
    """The stand-in, and its parts that are to be settled: none if there can be no stand-in."""
    if number is None:
        return None, []
    if type(cache) is library.EncoderDecoderCache:
        halves = cache.self_attention_cache, cache.cross_attention_cache
        if cache.is_updated.get(number) or not all(_is_empty(half, number, library) for half in halves):
            return None, []
        parts = [*(_EmptyPlace(half, number) for half in halves), _UnsetFlag(cache.is_updated, number)]
        pair = object.__new__(library.EncoderDecoderCache)  # Blocks tell it from other caches by its class.
        pair.self_attention_cache, pair.cross_attention_cache, pair.is_updated = parts
        return pair, parts
    place = _EmptyPlace(cache, number)
    return place, [place] if _is_empty(cache, number, library) else []


def _is_empty(cache: Any, number: int, library: Any) -> bool:
    if type(cache) is not library.DynamicCache or cache.offloading:
        return False
    kind = type(cache.layers[number]) if number < len(cache.layers) else cache.layer_class_to_replicate
    return kind in (library.DynamicLayer, library.DynamicSlidingWindowLayer) and cache.get_seq_length(number) == 0
