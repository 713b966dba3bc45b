"""Attention within the segments of one row, which Dynamo takes whole and which also runs eagerly."""

import torch
import torch.nn.functional as F
from torch import Tensor

from distfuse.capture.patterns.attention import Modifiers, attend_with_exact_mask
from distfuse.kernels.mask_tiles import as_matrices


@torch.compiler.allow_in_graph
def attend_within_segments(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, scale: float, dropout: float) -> Tensor:
    """Operands are [1, heads, length, size]. `bounds` ascend from 0 to the length."""
    tokens, bounds = torch.arange(q.shape[2], device=q.device)[:, None], bounds.to(q.device)
    start = torch.where(bounds <= tokens, bounds, 0).amax(1)
    end = torch.where(bounds > tokens, bounds, q.shape[2]).amin(1)
    spans = torch.stack([start, end, torch.ones_like(end), torch.zeros_like(end), start, end]).int()[None, None]
    if type(q) is Tensor:
        return F.scaled_dot_product_attention(q, k, v, as_matrices(spans), dropout, scale=scale, enable_gqa=True)
    return attend_with_exact_mask(q, k, v, spans, False, scale, q.dtype, Modifiers(dropout=dropout))
