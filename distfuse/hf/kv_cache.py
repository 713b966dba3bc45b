"""Keeps transformers' key-value caches out of a block's graph.

A block finds its place in the cache by its own number, and the places before it are already filled, so every block
would get a graph of its own. But a place only hands back what it holds and what it is given. The block gets a stand-in
that does the same, and the real cache is updated after the graph has run.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn

from distfuse.capture.log import CompileLog
from distfuse.hf.patches import Imported
from distfuse.internals.comptime_api import is_traced_attribute

_NUMBER, _FILL = "layer_idx", "_distfuse_fill"
_CACHES = Imported("transformers.cache_utils")

Pair = tuple[Tensor, Tensor]


class _Place:
    """A cache as one block sees it. Whatever else than its own place it asks for, it gets from the real cache."""

    def __init__(self, real: Any, number: int, held: Pair | None) -> None:
        self._real, self._number, self._held = real, number, held
        self._pending: Pair | None = None
        self._settled = False

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if self._settled or self._pending is not None or not is_traced_attribute(_NUMBER, layer_idx):
            return self._settle().update(key_states, value_states, layer_idx, *args, **kwargs)
        self._pending = key_states, value_states
        if self._held is None:
            return key_states, value_states
        return torch.cat([self._held[0], key_states], -2), torch.cat([self._held[1], value_states], -2)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        if self._settled or not is_traced_attribute(_NUMBER, layer_idx):
            return self._settle().get_seq_length(layer_idx)
        return sum([pair[0].shape[-2] for pair in (self._held, self._pending) if pair is not None])

    def _settle(self) -> Any:
        """The real cache, brought up to date."""
        if self._pending is not None:
            self._real.update(*self._pending, self._number)
        self._pending, self._settled = None, True
        return self._real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._settle(), name)


class _BlankStates(_Place):
    """The same for a recurrent layer whose place holds no state yet."""

    def __init__(self, real: Any, number: int) -> None:
        super().__init__(real, number, None)
        self._convolved: Any = None
        self._recurred: Any = None

    def _is_untouched(self, layer_idx: Any, update: Any) -> bool:
        return not self._settled and update is None and is_traced_attribute(_NUMBER, layer_idx)

    def has_previous_state(self, layer_idx: int | None = None, *args: Any, **kwargs: Any) -> Any:
        blank = self._is_untouched(layer_idx, self._convolved)
        return False if blank else self._settle().has_previous_state(layer_idx, *args, **kwargs)

    def get_conv_state(self, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        blank = self._is_untouched(layer_idx, self._convolved)
        return None if blank else self._settle().get_conv_state(layer_idx, *args, **kwargs)

    def get_recurrent_state(self, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        blank = self._is_untouched(layer_idx, self._recurred)
        return None if blank else self._settle().get_recurrent_state(layer_idx, *args, **kwargs)

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> Any:
        return 0 if self._is_untouched(layer_idx, None) else self._settle().get_recurrent_states_to_keep(layer_idx)

    def update_conv_state(self, conv_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        is_padded = conv_states.shape[-1] < (kwargs.get("conv_kernel_size") or 0)
        if is_padded or not self._is_untouched(layer_idx, self._convolved):
            return self._settle().update_conv_state(conv_states, layer_idx, *args, **kwargs)
        self._convolved = conv_states, args, kwargs
        return conv_states

    def update_recurrent_state(self, recurrent_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if not self._is_untouched(layer_idx, self._recurred):
            return self._settle().update_recurrent_state(recurrent_states, layer_idx, *args, **kwargs)
        self._recurred = recurrent_states, args, kwargs
        return recurrent_states

    def _settle(self) -> Any:
        for name, update in ("update_conv_state", self._convolved), ("update_recurrent_state", self._recurred):
            if update is not None and not self._settled:
                getattr(self._real, name)(update[0], self._number, *update[1], **update[2])
        return super()._settle()


def only_fills(thing: Any, attributes: Collection[str]) -> bool:
    """Whether setting these attributes is a block's leaving its keys and values with a stand-in."""
    return isinstance(thing, _Place) and set(attributes) == {"_pending"}


@functools.cache
def _place_like(kind: type, place: type = _Place) -> type:
    """Blocks tell caches apart by their class."""
    return type(kind.__name__, (place, kind), {})


class _UnsetFlag:
    """The same for an encoder-decoder cache's dictionary of which blocks have stored the encoder's keys."""

    def __init__(self, real: dict[int, bool], number: int) -> None:
        self._real, self._number = real, number
        self._pending: bool | None = None

    def get(self, layer_idx: int, default: Any = None) -> Any:
        if not is_traced_attribute(_NUMBER, layer_idx):
            return self._settle().get(layer_idx, default)
        return default if self._pending is None else self._pending

    def __setitem__(self, layer_idx: int, flag: bool) -> None:
        if is_traced_attribute(_NUMBER, layer_idx):
            self._pending = flag
        else:
            self._settle()[layer_idx] = flag

    def _settle(self) -> dict[int, bool]:
        if self._pending is not None:
            self._real[self._number] = self._pending
        return self._real


def number_of(block: nn.Module) -> int | None:
    """The block's place in a cache, if it has just one."""
    return _number_at(block, _numbered(block))


def _numbered(block: nn.Module) -> list[str]:
    return [path for path, part in block.named_modules() if vars(part).get(_NUMBER) is not None]


def _number_at(block: nn.Module, paths: list[str]) -> int | None:
    """Raises KeyError if one of these parts is gone, or has no number."""
    numbers = set()
    for path in paths:
        part: Any = block
        for name in path.split(".") if path else ():
            part = part._modules[name]
        numbers.add(getattr(part, "__dict__", {})[_NUMBER])
    return numbers.pop() if len(numbers) == 1 else None


class WithoutCache:
    """Calls a block's `compiled` forward with a stand-in for its cache, and decodes with its `eager` one."""

    def __init__(
        self, compiled: Callable[..., Any], eager: Callable[..., Any], block: nn.Module, log: CompileLog
    ) -> None:
        self.compiled, self.eager, self.log = compiled, eager, log
        self._numbered = _numbered(block)

    def number(self, block: nn.Module) -> int | None:
        """Read at each call: blocks get new numbers when some are dropped or repeated, and copies share this object."""
        try:
            return _number_at(block, self._numbered)
        except KeyError:
            self._numbered = _numbered(block)
            return number_of(block)

    def place_for_step(self, block: nn.Module, cache: Any) -> int | None:
        """While a step is traced: the block's number, if its place in the cache is empty and of a plain kind."""
        library, number = _CACHES.module, _number_at(block, self._numbered)
        return number if number is not None and _is_blank(cache, number, library) else None

    def __call__(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        library, cache = _CACHES.module, next(filter(is_cache, (*args, *kwargs.values())), None)
        if cache is None or isinstance(cache, _Place):
            return self.compiled(block, *args, **kwargs)
        number = self.number(block)
        stand_in, parts = (None, []) if number is None else _stand_in(cache, number, library)
        if stand_in is None:
            if torch.is_grad_enabled():
                return self.compiled(block, *args, **kwargs)
            self.log.outside[f"{type(block).__name__} without gradients, on a filled or special cache"] = None
            return self.eager(block, *args, **kwargs)
        own = set(vars(stand_in))
        result = self.compiled(
            block,
            *(stand_in if x is cache else x for x in args),
            **{name: stand_in if x is cache else x for name, x in kwargs.items()},
        )
        for part in parts:
            part._settle()
        # Some blocks leave things for later ones in attributes of their own making.
        vars(cache).update({name: x for name, x in vars(stand_in).items() if name not in own})
        return tuple(cache if x is stand_in else x for x in result) if type(result) is tuple else result


def _stand_in(cache: Any, number: int, library: Any) -> tuple[Any, list[Any]]:
    """The stand-in, if there can be one, and its parts that are to be settled."""
    if type(cache) is not library.EncoderDecoderCache:
        place = _place(cache, number, library)
        return place, [place]
    halves = [_place(half, number, library) for half in (cache.self_attention_cache, cache.cross_attention_cache)]
    if cache.is_updated.get(number) or any(half is None for half in halves):
        return None, []
    parts, pair = [*halves, _UnsetFlag(cache.is_updated, number)], object.__new__(type(cache))
    pair.self_attention_cache, pair.cross_attention_cache, pair.is_updated = parts
    return pair, parts


def _kind_of_place(cache: Any, number: int, library: Any) -> type | None:
    if type(cache) is not library.DynamicCache or cache.offloading:
        return None
    return type(cache.layers[number]) if number < len(cache.layers) else cache.layer_class_to_replicate


def _is_blank(cache: Any, number: int, library: Any) -> bool:
    plain = _kind_of_place(cache, number, library) in (library.DynamicLayer, library.DynamicSlidingWindowLayer)
    return plain and cache.get_seq_length(number) == 0


def _place(cache: Any, number: int, library: Any) -> Any:
    place = _place_like(library.DynamicCache)
    if _is_blank(cache, number, library):
        return place(cache, number, None)
    if _kind_of_place(cache, number, library) is library.LinearAttentionLayer:
        layer = cache.layers[number]
        used = *layer.is_conv_states_initialized.values(), *layer.is_recurrent_states_initialized.values()
        return (
            None if layer.record_past or any(used) else _place_like(library.DynamicCache, _BlankStates)(cache, number)
        )
    if _kind_of_place(cache, number, library) is library.DynamicLayer and torch.is_grad_enabled():  # Prefix tuning.
        return place(cache, number, (cache.layers[number].keys, cache.layers[number].values))
    return None


def is_cache(thing: Any) -> bool:
    return _CACHES.module is not None and isinstance(thing, _CACHES.module.Cache)


class _Keeper:
    """The real cache of a block in a step, which holds that block's keys and values and knows nothing else."""

    pair: tuple[Tensor, ...] = ()

    def update(self, keys: Tensor, values: Tensor, _number: int) -> None:
        self.pair = keys, values


def blank_place(number: int | None) -> Any:
    """For a block in a step, which fills the real cache after all blocks have run."""
    return _place_like(_CACHES.module.DynamicCache)(_Keeper(), number, None)


def left_in(place: Any) -> tuple[Tensor, ...]:
    return place._settle().pair


def fill_when_read(outputs: Any, fill: Callable[[], None]) -> None:
    """For a step's outputs, whose cache is blank until `fill` has run. Training seldom reads it."""
    parts = outputs.values() if isinstance(outputs, dict) else outputs if isinstance(outputs, tuple) else ()
    caches = [x for x in parts if is_cache(x)]
    if len(caches) != 1:
        return fill()
    vars(caches[0])[_FILL] = fill
    caches[0].__class__ = _blank_like(caches[0].__class__)
    return None


@functools.cache
def _blank_like(kind: type) -> type:
    def attribute(cache: Any, name: str) -> Any:
        if name in ("layers", "__dict__", "__reduce_ex__"):
            own = object.__getattribute__(cache, "__dict__")
            own[_FILL]()
            del own[_FILL]
            cache.__class__ = kind
        return object.__getattribute__(cache, name)

    return type(kind.__name__, (kind,), {"__getattribute__": attribute})
