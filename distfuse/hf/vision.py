"""Vision towers that put all images' patches in one row, and attend within each image or window.

With `sdpa` or `eager`, transformers reads the lengths on the host and loops over the pieces, which no graph can hold.
With flash attention it makes one call. So while such a layer is traced it is told to use that, and gets ours.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

from torch import Tensor, nn

from distfuse.capture.segments import attend_within_segments
from distfuse.hf.patches import while_traced
from distfuse.internals.torch_api import autocast_dtype

_NAME = "distfuse_flash_within_segments"  # transformers looks for "flash" in it.
_NAMES = {"is_flash_attention_requested", "get_interface", "cat"}
_OTHER_OPTIONS = ("attention_mask", "sliding_window", "softcap", "s_aux", "position_bias")


def make_towers_traceable(model: nn.Module) -> None:
    for kind in {type(module) for module in model.modules()}:
        _trace_as_flash(next(base for base in kind.__mro__ if "forward" in vars(base)))


@functools.cache
def _trace_as_flash(kind: Any) -> None:
    original = kind.forward
    code = getattr(inspect.unwrap(original), "__code__", None)
    if code is None or "cu_seqlens" not in code.co_varnames or not _NAMES.issubset(code.co_names):
        return
    from transformers import AttentionInterface

    AttentionInterface.register(_NAME, _attend)
    place = code.co_varnames.index("max_seqlen") if "max_seqlen" in code.co_varnames[: code.co_argcount] else 0

    def traced(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if layer.config._attn_implementation not in ("sdpa", "eager"):
            return original(layer, *args, **kwargs)
        # Without the longest piece's length, which our attention does not need, it would read that on the host.
        longest = {"max_seqlen": 0} if place > len(args) else {}
        return original(_With(layer, config=_With(layer.config, _attn_implementation=_NAME)), *args, **kwargs | longest)

    while_traced(kind, "forward", traced)


class _With:
    """An object, but for some attributes."""

    def __init__(self, real: Any, **changed: Any) -> None:
        self._real, self._changed = real, changed

    def __getattr__(self, name: str) -> Any:
        return self._changed[name] if name in self._changed else getattr(self._real, name)


def _attend(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, *, cu_seq_lens_q: Tensor, **options: Any
) -> tuple[Tensor, None]:
    causal = options.get("is_causal", getattr(layer, "is_causal", True))
    if causal or len(q) != 1 or any([options.get(name) is not None for name in _OTHER_OPTIONS]):
        raise NotImplementedError("its attention is more than that of one row's pieces, each within itself")
    scale = q.shape[3] ** -0.5 if options.get("scaling") is None else options["scaling"]
    dtype = autocast_dtype(q) or q.dtype
    out = attend_within_segments(
        q.to(dtype), k.to(dtype), v.to(dtype), cu_seq_lens_q, scale, options.get("dropout", 0.0)
    )
    return out.transpose(1, 2), None
