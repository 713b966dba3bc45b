"""The forms of an attention mask that kernels read, each made once and shared by all layers and the backward."""

import functools
import math
import weakref
from dataclasses import dataclass, field

import torch
from torch import Tensor

from distfuse.internals.torch_api import version_of, view_base
from distfuse.internals.triton_api import current_stream
from distfuse.kernels.attention import ABSORBED, ABSORBING, PADDING
from distfuse.kernels.driver import capture_id
from distfuse.kernels.mask_tiles import TileList, as_matrices, is_spans, summarise

# Models hide keys with `finfo.min` as often as with -inf. This far below its row's largest entry, a key has no weight.
_NEGLIGIBLE = 2.0**15

# In units of 1 / epsilon. Here they go by whole rows.
_ABSORBING, _ABSORBED = (x.value * torch.finfo(torch.float32).eps for x in (ABSORBING, ABSORBED))

_MOST_VIEWS_PER_STORAGE = 8


@dataclass(frozen=True)
class Bias:
    """An additive mask, causality included, with -inf for every key that has no weight."""

    padded: Tensor  # [batch, heads, queries, keys], the last two padded with -inf.
    # [batch, heads, queries, 1]. A row that absorbs its scores attends evenly to n keys, but its log-sum-exp absorbs
    # log n too, so a backward kernel takes each weight for 1. Scaling the row's gradient by this 1 / n makes up for it.
    share: Tensor | None

    @functools.cached_property
    def transposed(self) -> Tensor:
        return self.padded.mT.contiguous()


@dataclass(frozen=True)
class _Forms:
    """A version counts only the writes through one tensor and its views, so these serve no other in that memory."""

    base: weakref.ref[Tensor]
    biases: dict[torch.dtype, Bias] = field(default_factory=dict)
    lists: dict[tuple[int, int, bool], TileList] = field(default_factory=dict)


_cache: weakref.WeakKeyDictionary[object, dict[tuple[object, ...], _Forms]] = weakref.WeakKeyDictionary()
_layers: set[object] = set()


def forget_masks() -> None:
    _cache.clear()
    _layers.clear()


def enter_layer(layer: object) -> None:
    """Forms last until a layer comes again: the next batch may have come by a write that no version counts."""
    if layer in _layers:
        forget_masks()
    _layers.add(layer)


@dataclass(frozen=True)
class Mask:
    """Spans, or a 4-D mask that broadcasts to `queries` by `keys`. It is combined with a causal one if `causal`."""

    tensor: Tensor
    queries: int
    keys: int
    causal: bool

    @property
    def additive(self) -> bool:
        return self.tensor.is_floating_point()

    def bias(self, dtype: torch.dtype) -> Bias:
        biases = self._forms.biases
        if dtype not in biases:
            biases[dtype] = _make_bias(self._matrices(), self.causal, dtype)
        return biases[dtype]

    def tiles(self, rows: int, columns: int, *, transposed: bool) -> TileList:
        lists, key = self._forms.lists, (rows, columns, transposed)
        if key not in lists:
            if self.additive:
                source = self.bias(self.tensor.dtype).padded[:, :, : self.queries, : self.keys]
            else:
                source = self.tensor.contiguous() if is_spans(self.tensor) else self._matrices()
            lists[key] = summarise(source, rows, columns, causal=self.causal, transposed=transposed)
        return lists[key]

    def _matrices(self) -> Tensor:
        """The mask with whole matrices, but without repeats along batch and heads."""
        distinct = tuple(slice(None) if stride else slice(1) for stride in self.tensor.stride()[:2])
        return as_matrices(self.tensor.detach()[distinct]).expand(-1, -1, self.queries, self.keys)

    @functools.cached_property
    def _forms(self) -> _Forms:
        tensor, base = self.tensor, view_base(self.tensor)
        # A change would go unnoticed: the first has no version, and a fused optimizer does not count its writes.
        if tensor.is_inference() or (base.requires_grad and base.is_leaf):
            return _Forms(weakref.ref(base))
        stream = capture = None
        if tensor.is_cuda:
            stream = current_stream(tensor.get_device())
            # A graph must hold the kernels that make the forms, since a replay may find other values in the mask.
            capture = capture_id(stream) if torch.cuda.is_current_stream_capturing() else None
        layout = (tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
        key = (version_of(tensor), stream, capture, layout, self.queries, self.keys, self.causal)
        views = _cache.setdefault(tensor.untyped_storage(), {})
        forms = views.get(key)
        if forms is None or forms.base() is not base:
            if len(views) >= _MOST_VIEWS_PER_STORAGE or any(other[0] != key[0] for other in views):
                views.clear()
            forms = views[key] = _Forms(weakref.ref(base))
        return forms


def _make_bias(mask: Tensor, causal: bool, dtype: torch.dtype) -> Bias:
    batch, heads, queries, keys = mask.shape
    height, width = (-(-size // PADDING.value) * PADDING.value for size in (queries, keys))
    padded = mask.new_full((batch, heads, height, width), -math.inf, dtype=dtype)
    bias = padded[:, :, :queries, :keys]
    if mask.dtype == torch.bool:
        bias.masked_fill_(mask.tril() if causal else mask, 0)
        return Bias(padded, None)
    if torch.finfo(mask.dtype).min < torch.finfo(dtype).min:  # The cast must not turn a finite entry into -inf.
        mask = mask.where(mask == -math.inf, mask.clamp(min=torch.finfo(dtype).min))
    bias.copy_(mask)
    if causal:
        bias.masked_fill_(mask.new_ones((queries, keys), dtype=torch.bool).triu_(1), -math.inf)
    top = bias.amax(3, keepdim=True)
    bias.masked_fill_(top - bias > _NEGLIGIBLE, -math.inf)
    wide = torch.promote_types(dtype, torch.float32)
    epsilon = torch.finfo(wide).eps
    if torch.finfo(dtype).min > _ABSORBING / epsilon:
        return Bias(padded, None)
    absorbed = (top < _ABSORBING / epsilon) & (bias > -math.inf)
    bias.masked_fill_(absorbed, _ABSORBED / epsilon)
    return Bias(padded, 1 / absorbed.sum(3, keepdim=True, dtype=wide).clamp_(min=1))
