"""Attention with the semantics of `F.scaled_dot_product_attention`, run by the fastest backend that takes it.

q is [B, H, S, D], k is [B, Hkv, L, D] and v is [B, Hkv, L, Dv], with Hkv dividing H. Results are dense in the memory
order [B, S, H, D]. A row that sees no key gives zeros, zero gradients and a log-sum-exp of zero.
"""

import functools
import math
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from distfuse.internals import attention_api as api
from distfuse.kernels import sparse_attention
from distfuse.kernels.masks import Mask

Backend = Literal["cudnn", "flash", "sparse", "efficient", "cpu", "math"]

# Every GPU kernel loads 16 bytes at a time.
_ALIGNMENT = 8

# The block-sparse kernels address the rows of a tile in 32 bits.
_LARGEST_ROW_STRIDE = 2**23


class Problem(NamedTuple):
    """All that the choice of a backend depends on. Lengths are left out, but for what kind they are."""

    device: str
    capability: tuple[int, int]
    dtype: torch.dtype
    size: int
    size_v: int
    masked: bool
    skewed: bool  # Causal, with different numbers of queries and keys.
    single: bool  # One query or one key.
    varying: bool
    kernels: bool
    cudnn: bool = True
    flash: bool = True
    efficient: bool = True


@functools.cache
def choose_backend(problem: Problem) -> Backend:
    """The fastest backend that is allowed and can run `problem`."""
    half = problem.dtype in (torch.float16, torch.bfloat16)
    widest, square = max(problem.size, problem.size_v), problem.size == problem.size_v
    sparse = problem.masked and problem.kernels and widest <= sparse_attention.LARGEST_HEAD
    if problem.device == "cpu":
        if sparse and problem.dtype != torch.float64:
            return "sparse"
        return "cpu" if square and problem.flash else "math"
    if problem.device != "cuda" or problem.dtype == torch.float64:
        return "math"
    ampere = problem.capability >= (8, 0)
    if half and ampere and sparse:
        return "sparse"
    if half and ampere and not problem.masked:
        cudnn_fits = widest <= 128 or (square and widest == 256 and problem.capability == (9, 0))
        if problem.cudnn and cudnn_fits and not problem.varying and not problem.single:
            return "cudnn"
        flash_fits = square and widest <= (256 if problem.capability in ((8, 0), (9, 0)) else 192)
        if problem.flash and flash_fits and not problem.skewed:
            return "flash"
    return "efficient" if problem.efficient and (ampere or problem.dtype != torch.bfloat16) else "math"


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *,
    causal: bool,
    scale: float | None,
    varying: bool,
    kernels: bool,
) -> tuple[Tensor, Tensor]:
    """The output, and each row's log-sum-exp as a contiguous [B, H, S].

    `mask` is 4-D and broadcasts; it is bool or additive. `varying` says that lengths change from call to call, which
    rules out cuDNN, as it plans anew for each. `kernels` allows our own Triton kernels.
    """
    backend, scale = _plan(q, k, v, mask, causal, scale, varying, kernels)
    forms = None if mask is None else Mask(mask, q.shape[2], k.shape[2], causal)
    size_v = v.shape[3]
    if backend != "math":
        q, k, v = _loadable(backend, q, k, v)
    if backend == "cudnn":
        out, lse = api.cudnn_forward(q, k, v, causal, scale)
    elif backend == "flash":
        out, lse = api.flash_forward(q, k, v, causal, scale)
    elif backend == "sparse":
        assert forms is not None
        out, lse = sparse_attention.forward(q, k, v, forms, scale)
    elif backend == "efficient":
        out, lse = api.efficient_forward(q, *_ungrouped(q, k, v), *_dense_mask(q, forms, causal), scale)
    elif backend == "cpu":
        out, lse = api.cpu_forward(q, k, v, *_dense_mask(q, forms, causal), scale)
    else:
        out, lse = _math_forward(q, k, v, mask, causal, scale)
    return _token_major(out, size_v), lse.contiguous()


def attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Tensor | None,
    *,
    causal: bool,
    scale: float | None,
    varying: bool,
    kernels: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v, given the arguments and results of `attention`."""
    backend, scale = _plan(q, k, v, mask, causal, scale, varying, kernels)
    forms = None if mask is None else Mask(mask, q.shape[2], k.shape[2], causal)
    size, size_v, groups = q.shape[3], v.shape[3], k.shape[1]
    if backend != "math":
        if forms is not None and forms.additive:
            share = forms.bias(forms.tensor.dtype if backend == "sparse" else _bias_dtype(q, mask)).share
            grad = grad if share is None else torch.mul(grad, share, out=torch.empty_like(out))
        grad, q, k, v, out = _loadable(backend, grad, q, k, v, out)
        lse = lse.clone(memory_format=torch.contiguous_format) if lse.data_ptr() % 16 else lse.contiguous()
    if backend == "cudnn":
        grad, out = _token_major(grad, v.shape[3]), _token_major(out, v.shape[3])
        dq, dk, dv = api.cudnn_backward(grad, q, k, v, out, lse, causal, scale)
    elif backend == "flash":
        dq, dk, dv = api.flash_backward(grad, q, k, v, out, lse, causal, scale)
    elif backend == "sparse":
        assert forms is not None
        dq, dk, dv = sparse_attention.backward(grad, q, k, v, out, lse, forms, scale)
    elif backend == "efficient":
        grad, out, masking = (
            _token_major(grad, v.shape[3]),
            _token_major(out, v.shape[3]),
            _dense_mask(q, forms, causal),
        )
        dq, dk, dv = api.efficient_backward(grad, q, *_ungrouped(q, k, v), out, lse, *masking, scale)
        dk, dv = _sum_groups(dk, groups), _sum_groups(dv, groups)
    elif backend == "cpu":
        dq, dk, dv = api.cpu_backward(grad, q, k, v, out, lse, *_dense_mask(q, forms, causal), scale)
    else:
        dq, dk, dv = _math_backward(grad, q, k, v, mask, causal, scale)
    return _token_major(dq, size), _token_major(dk, size), _token_major(dv, size_v)


def _plan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    varying: bool,
    kernels: bool,
) -> tuple[Backend, float]:
    batch, heads, queries, size = q.shape
    _, groups, keys, size_v = v.shape
    if k.shape != (batch, groups, keys, size) or len(v) != batch or (heads and (not groups or heads % groups)):
        raise ValueError(
            f"attention cannot take q {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}: expand them to one "
            "batch size, and give k and v the same length and a number of heads that divides q's"
        )
    full = (batch, heads, queries, keys)
    if mask is not None and (mask.dim() != 4 or any(n not in (1, m) for n, m in zip(mask.shape, full))):
        raise ValueError(f"attention needs a 4-D mask that broadcasts to {full}, not one of {tuple(mask.shape)}")
    if scale is None:
        scale = 1 / math.sqrt(max(size, 1))
    if (
        0 in full or not size or not size_v or scale <= 0
    ):  # Fused kernels scale their masks' -inf along with the scores.
        return "math", scale
    device, capability, has_cudnn = _describe(q.device)
    flags = torch.backends.cuda
    cudnn = has_cudnn and flags.cudnn_sdp_enabled() and not torch.are_deterministic_algorithms_enabled()
    kinds = (mask is not None, causal and queries != keys, queries == 1 or keys == 1)
    # The efficient kernel takes a mask only in the queries' dtype, which would round a bias.
    efficient = flags.mem_efficient_sdp_enabled() and _bias_dtype(q, mask) == q.dtype
    allowed = (cudnn, flags.flash_sdp_enabled(), efficient)
    return choose_backend(Problem(device, capability, q.dtype, size, size_v, *kinds, varying, kernels, *allowed)), scale


@functools.cache
def _describe(device: torch.device) -> tuple[str, tuple[int, int], bool]:
    """The device's type and compute capability, and whether cuDNN has attention for it."""
    if device.type != "cuda":
        return device.type, (0, 0), False
    return "cuda", torch.cuda.get_device_capability(device), (torch.backends.cudnn.version() or 0) >= 90000


def _loadable(backend: Backend, *tensors: Tensor) -> list[Tensor]:
    """The tensors themselves where the backend can read them, else copies with heads padded by zeros."""
    if backend == "cpu":
        return [x if x.stride(3) == 1 else x.clone(memory_format=torch.contiguous_format) for x in tensors]
    return [x if _is_aligned(x) else _padded_copy(x) for x in tensors]


def _is_aligned(x: Tensor) -> bool:
    batch, head, row, last = x.stride()
    divisible = (batch | head | row | x.shape[3]) % _ALIGNMENT == 0 and x.data_ptr() % 16 == 0
    return divisible and last == 1 and batch > 0 and head > 0 and 0 < row < _LARGEST_ROW_STRIDE


def _padded_copy(x: Tensor) -> Tensor:
    batch, heads, length, size = x.shape
    padding = -size % _ALIGNMENT
    copy = (x.new_zeros if padding else x.new_empty)((batch, length, heads, size + padding)).transpose(1, 2)
    copy[..., :size] = x
    return copy


def _token_major(x: Tensor, size: int) -> Tensor:
    """The first `size` columns of `x`, with exactly the strides of a dense [B, S, H, size]."""
    batch, heads, length, width = x.shape
    strides = (length * heads * size, size, heads * size, 1)
    if width == size and x.stride() == strides:
        return x
    dense = x[..., :size].transpose(1, 2).contiguous()
    return dense.as_strided((batch, heads, length, size), strides)


def _dense_mask(q: Tensor, mask: Mask | None, causal: bool) -> tuple[Tensor | None, bool]:
    """The bias and the causal flag for a library kernel."""
    if mask is None:
        return None, causal
    padded = mask.bias(_bias_dtype(q, mask.tensor)).padded
    return padded[:, :, : mask.queries, : mask.keys].expand(*q.shape[:3], mask.keys), False


def _bias_dtype(q: Tensor, mask: Tensor | None) -> torch.dtype:
    return torch.float32 if mask is not None and mask.dtype == torch.float32 and q.itemsize == 2 else q.dtype


def _ungrouped(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    if k.shape[1] == q.shape[1]:
        return k, v
    repeats = q.shape[1] // k.shape[1]
    return k.repeat_interleave(repeats, 1), v.repeat_interleave(repeats, 1)


def _sum_groups(x: Tensor, groups: int) -> Tensor:
    if x.shape[1] == groups:
        return x
    return x.transpose(1, 2).unflatten(2, (groups, x.shape[1] // groups)).sum(3).transpose(1, 2)


def _math_weights(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    scores = q @ k.mT * scale
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask.to(scores.dtype)
    if causal:
        scores = scores.where(q.new_ones(scores.shape[2:], dtype=torch.bool).tril_(), -math.inf)
    lse = scores.logsumexp(3)
    blind = lse == -math.inf
    return F.softmax(scores, 3).masked_fill_(blind[..., None], 0), lse.masked_fill_(blind, 0)


def _math_forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    dtype = q.dtype
    q, k, v = (x.to(torch.promote_types(dtype, torch.float32)) for x in (q, *_ungrouped(q, k, v)))
    with torch.autocast(q.device.type, enabled=False):
        weights, lse = _math_weights(q, k, mask, causal, scale)
        return (weights @ v).to(dtype), lse


def _math_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    dtype, groups = q.dtype, k.shape[1]
    grad, q, k, v = (x.to(torch.promote_types(dtype, torch.float32)) for x in (grad, q, *_ungrouped(q, k, v)))
    with torch.autocast(q.device.type, enabled=False):
        weights, _ = _math_weights(q, k, mask, causal, scale)
        d_weights = grad @ v.mT
        d_scores = weights * (d_weights - (weights * d_weights).sum(3, keepdim=True)) * scale
        dk, dv = _sum_groups(d_scores.mT @ q, groups), _sum_groups(weights.mT @ grad, groups)
        return (d_scores @ k).to(dtype), dk.to(dtype), dv.to(dtype)
