"""Attention with the semantics of `F.scaled_dot_product_attention`, run by the fastest backend that takes it.

q is [B, H, S, D], k is [B, Hkv, L, D] and v is [B, Hkv, L, Dv], with Hkv dividing H. Results are dense in the memory
order [B, S, H, D]. A row that sees no key gives zeros, zero gradients and a log-sum-exp of zero.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from distfuse.compile.errors import InvalidGraph
from distfuse.compile.extents import Extent, Shape, maximum, minimum, product
from distfuse.compile.ir import TensorType, Value
from distfuse.compile.library.table import TOKEN_MAJOR, Labels, LibraryOp, private_autograd, widened
from distfuse.compile.ops import same_shape
from distfuse.compile.tensors import dense_strides
from distfuse.compile.verifying.comparing import TOLERANCE
from distfuse.internals import attention_api as api
from distfuse.kernels import sparse_attention
from distfuse.kernels.mask_tiles import as_matrices, is_spans
from distfuse.kernels.masks import Mask

Backend = Literal["cudnn", "flash", "sparse", "efficient", "cpu", "math"]

# Every GPU kernel loads 16 bytes at a time.
_ALIGNMENT = 8

# The block-sparse kernels address the rows of a tile in 32 bits.
_LARGEST_ROW_STRIDE = 2**23

_LARGE = 2**29  # Bytes of queries, from which each group of heads fills a GPU by itself.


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
        # As in torch: on GPUs with little shared memory, flash has no backward for heads between 192 and 224.
        cramped = (8, 6) <= problem.capability <= (8, 9) or problem.capability[0] == 12
        flash_fits = square and widest <= 256 and not (cramped and 192 < widest <= 224)
        if problem.flash and flash_fits and not problem.skewed:
            return "flash"
    return "efficient" if problem.efficient and (ampere or problem.dtype != torch.bfloat16) else "math"


def skips_hidden_tiles(device: torch.device, dtype: torch.dtype, size: int) -> bool:
    """Whether masked attention on heads of this size takes time only for what its mask leaves."""
    problem = Problem(*_describe(device)[:2], dtype, size, size, True, False, False, True, device.type == "cuda")
    return choose_backend(problem) == "sparse"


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

    `mask` is 4-D and broadcasts; it is bool or additive, or else the spans of a packed row. `varying` says that lengths
    change from call to call, which rules out cuDNN, as it plans anew for each. `kernels` allows our own Triton kernels.
    """
    backend, scale = _plan(q, k, v, mask, causal, scale, varying, kernels)
    if q.nbytes >= _LARGE and _splits(k, mask):
        options: Any = {"causal": causal, "scale": scale, "varying": varying, "kernels": kernels}
        return _group_by_group(functools.partial(attention, mask=mask, **options), q, k, v)
    forms = None if mask is None else Mask(mask, q.shape[2], k.shape[2], causal)
    size_v = v.shape[3]
    if backend != "math":
        q, k, v = loadable(backend, q, k, v)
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
    return token_major(out, size_v), lse.contiguous()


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
    if q.nbytes >= _LARGE and _splits(k, mask):
        options: Any = {"causal": causal, "scale": scale, "varying": varying, "kernels": kernels}
        return _group_by_group(functools.partial(attention_backward, mask=mask, **options), grad, q, k, v, out, lse)
    forms = None if mask is None else Mask(mask, q.shape[2], k.shape[2], causal)
    size, size_v, groups = q.shape[3], v.shape[3], k.shape[1]
    if backend != "math":
        if forms is not None and forms.additive:
            share = forms.bias(forms.tensor.dtype if backend == "sparse" else _bias_dtype(q, mask)).share
            grad = grad if share is None else torch.mul(grad, share, out=torch.empty_like(out))
        grad, q, k, v, out = loadable(backend, grad, q, k, v, out)
        lse = lse.clone(memory_format=torch.contiguous_format) if lse.data_ptr() % 16 else lse.contiguous()
    if backend == "cudnn":
        grad, out = token_major(grad, v.shape[3]), token_major(out, v.shape[3])
        dq, dk, dv = api.cudnn_backward(grad, q, k, v, out, lse, causal, scale)
    elif backend == "flash":
        dq, dk, dv = api.flash_backward(grad, q, k, v, out, lse, causal, scale)
    elif backend == "sparse":
        assert forms is not None
        dq, dk, dv = sparse_attention.backward(grad, q, k, v, out, lse, forms, scale)
        dk, dv = sum_groups(dk, groups), sum_groups(dv, groups)
    elif backend == "efficient":
        grad, out = token_major(grad, v.shape[3]), token_major(out, v.shape[3])
        masking = _dense_mask(q, forms, causal)
        dq, dk, dv = api.efficient_backward(grad, q, *_ungrouped(q, k, v), out, lse, *masking, scale)
        dk, dv = sum_groups(dk, groups), sum_groups(dv, groups)
    elif backend == "cpu":
        dq, dk, dv = api.cpu_backward(grad, q, k, v, out, lse, *_dense_mask(q, forms, causal), scale)
    else:
        dq, dk, dv = _math_backward(grad, q, k, v, mask, causal, scale)
    return token_major(dq, size), token_major(dk, size), token_major(dv, size_v)


def _splits(k: Tensor | Value, mask: Tensor | Value | None) -> bool:
    return isinstance(k.shape[1], int) and k.shape[1] > 2 and (mask is None or mask.shape[1] == 1)


def _group_by_group(function: Callable[..., Sequence[Tensor]], *operands: Tensor) -> Any:
    """For one head of keys at a time, as the libraries take several times their results' memory for themselves."""
    groups, wholes = min(x.shape[1] for x in operands), list[Tensor]()
    for group in range(groups):
        own = (x.chunk(groups, 1)[group] for x in operands)
        parts = function(*(token_major(x, x.shape[3]) if x.dim() == 4 else x.contiguous() for x in own))
        for number, part in enumerate(parts):
            if not group:
                shape = len(part), groups * part.shape[1], *part.shape[2:]
                strides: Any = dense_strides(shape, TOKEN_MAJOR if len(shape) == 4 else None)
                wholes.append(part.new_empty_strided(shape, strides))
            wholes[number].chunk(groups, 1)[group].copy_(part)
    return tuple(wholes)


def _scratch(usual: Extent, k: Value, mask: Value | None) -> Extent:
    """Group by group, the copies of the operands come on top."""
    if not _splits(k, mask):
        return usual
    return minimum(usual, maximum(9 * _LARGE, 7 * usual // (3 * k.shape[1])))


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
    shape = full if mask is None or is_spans(mask) else tuple(mask.shape)
    if len(shape) != 4 or any(n not in (1, m) for n, m in zip(shape, full)):
        raise ValueError(f"attention needs a 4-D mask that broadcasts to {full}, not one of {shape}")
    if scale is None:
        scale = 1 / math.sqrt(max(size, 1))
    # Fused kernels scale their masks' -inf along with the scores.
    if 0 in full or not size or not size_v or scale <= 0:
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


def loadable(backend: Backend, *tensors: Tensor) -> list[Tensor]:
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


def token_major(x: Tensor, size: int) -> Tensor:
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


def sum_groups(x: Tensor, groups: int) -> Tensor:
    if x.shape[1] == groups:
        return x
    return x.transpose(1, 2).unflatten(2, (groups, x.shape[1] // groups)).sum(3).transpose(1, 2)


def _math_weights(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    scores = q @ k.mT * scale
    if mask is not None:
        mask = as_matrices(mask)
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
    q, k, v = map(widened, (q, *_ungrouped(q, k, v)))
    with torch.autocast(q.device.type, enabled=False):
        weights, lse = _math_weights(q, k, mask, causal, scale)
        return (weights @ v).to(dtype), lse


def _math_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    dtype, groups = q.dtype, k.shape[1]
    grad, q, k, v = map(widened, (grad, q, *_ungrouped(q, k, v)))
    with torch.autocast(q.device.type, enabled=False):
        weights, _ = _math_weights(q, k, mask, causal, scale)
        d_weights = grad @ v.mT
        d_scores = weights * (d_weights - (weights * d_weights).sum(3, keepdim=True)) * scale
        dk, dv = sum_groups(d_scores.mT @ q, groups), sum_groups(weights.mT @ grad, groups)
        return (d_scores @ k).to(dtype), dk.to(dtype), dv.to(dtype)


def by_heads(q: Tensor, k: Tensor, mask: Tensor | None) -> Iterator[tuple[Any, Any, Tensor | None]]:
    """For each head of keys in each sequence: the index of its queries, its own, and its mask."""
    share, mask = q.shape[1] // max(k.shape[1], 1), None if mask is None else as_matrices(mask)
    for row, group in itertools.product(range(len(q)), range(k.shape[1])):
        queries = row, slice(group * share, (group + 1) * share)
        yield queries, (row, group), None if mask is None else mask.expand(*q.shape[:3], k.shape[2])[queries]


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None, **_: Any
) -> tuple[Tensor, Tensor]:
    """The output and the weights."""
    scores = widened(q @ k.mT) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if causal:
        scores = scores.masked_fill(q.new_ones(scores.shape[1:], dtype=torch.bool).triu(1), -math.inf)
    blind = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0).to(v.dtype)
    return weights @ v, weights


def _reference(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> list[Tensor]:
    """Shares no code with the backends. Only backward reads the log-sum-exp, and its reference does not."""
    out = q.new_empty(*q.shape[:3], v.shape[3])
    for queries, keys, hiding in by_heads(q, k, mask):
        out[queries] = _attend(q[queries], k[keys], v[keys], hiding, **options)[0]
    return [out, q.new_zeros(q.shape[:3])]


def _backward_reference(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, _out: Tensor, _lse: Tensor, mask: Tensor | None, **options: Any
) -> list[Tensor]:
    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
    for queries, keys, hiding in by_heads(q, k, mask):
        with private_autograd():
            leaves = [x.detach().requires_grad_() for x in (q[queries], k[keys], v[keys])]
            out = _attend(leaves[0], leaves[1], leaves[2], hiding, **options)[0]
            dq[queries], dk[keys], dv[keys] = torch.autograd.grad(out, leaves, grad[queries])
    return [dq, dk, dv]


def _backward_doubt(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, _lse: Tensor, mask: Tensor | None, **options: Any
) -> list[Tensor]:
    def weights() -> Iterator[tuple[Any, Any, Tensor]]:
        for queries, keys, hiding in by_heads(q, k, mask):
            yield queries, keys, _attend(widened(q[queries]), widened(k[keys]), widened(v[keys]), hiding, **options)[1]

    scale = q.shape[-1] ** -0.5 if options["scale"] is None else options["scale"]
    return doubt_of_gradients(grad, q, k, v, out, abs(scale), weights())


def doubt_of_gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, scale: float, heads: Iterator[tuple[Any, Any, Tensor]]
) -> list[Tensor]:
    """How far a fused kernel's roundings may move each gradient, which is far where its terms cancel.

    Such a kernel rounds the weights, their gradients and each head's part of a sum, and it takes each row's
    `sum(grad * out)` from the rounded output. `heads` is like `by_heads`, with weights in place of the mask.
    """

    def of_product(a: Tensor, b: Tensor) -> Tensor:
        return (a.square() @ b.square()).sqrt() + (a @ b).abs()

    dq, dk, dv = (widened(x.new_zeros(x.shape)) for x in (q, k, v))
    for queries, keys, weights in heads:
        own_q, own_k, own_v, own_grad = map(widened, (q[queries], k[keys], v[keys], grad[queries]))
        terms = own_grad * out[queries]
        of_scores = weights * (own_grad @ own_v.T - terms.sum(-1, keepdim=True)) * scale
        shifts = weights * terms.norm(dim=-1, keepdim=True) * scale
        dq[queries] = of_product(of_scores, own_k) + (shifts @ own_k).abs()
        dk[keys] = (of_product(of_scores.mT, own_q) + (shifts.square().mT @ own_q.square()).sqrt()).sum(0)
        dv[keys] = of_product(weights.mT, own_grad).sum(0)
    return [x * (TOLERANCE[out.dtype] / 8) for x in (dq, dk, dv)]


def _check(q: Value, k: Value, v: Value, *_mask: Any, **_options: Any) -> None:
    fit = q.rank == k.rank == v.rank == 4 and q.dtype == k.dtype == v.dtype and same_shape(k.shape[:3], v.shape[:3])
    if not (fit and same_shape((q.shape[0], q.shape[3]), (k.shape[0], k.shape[3]))):
        raise InvalidGraph(f"attention needs [batch, heads, length, size] operands that agree, not {q}, {k} and {v}")


def _check_backward(grad: Value, q: Value, k: Value, v: Value, out: Value, *_rest: Any, **_options: Any) -> None:
    _check(q, k, v)
    if not same_shape(grad.shape, out.shape):
        raise InvalidGraph(f"attention's output is {out}, but its gradient is {grad}")


def _results(q: Value, _k: Value, v: Value, _mask: Value | None, **_options: Any) -> list[TensorType]:
    wide = torch.promote_types(q.dtype, torch.float32)
    return [TensorType((*q.shape[:3], v.shape[3]), q.dtype), TensorType(q.shape[:3], wide)]


def _backward_layouts(*operands: Value, **_options: Any) -> list[Shape | None]:
    out, lse = dense_strides(operands[4].shape, TOKEN_MAJOR), dense_strides(operands[5].shape)
    return [out, None, None, None, out, lse, None]


def _flops(q: Value, v: Value, passes: tuple[int, int], causal: bool) -> Extent:
    """`passes` counts the products over the heads of q and k, and over those of v. Causal ones skip half."""
    return (
        (1 if causal else 2) * product((*q.shape[:3], v.shape[2])) * (passes[0] * q.shape[3] + passes[1] * v.shape[3])
    )


def _sharding(*operands: Value | None, **_options: Any) -> list[Labels]:
    """By sequences and by heads. A mask, or a single group of keys, may be the same for all of either."""
    shapes = [x.shape for x in operands if x]
    batch, heads = shapes[0][:2]
    return [*([0 if x[0] == batch else None, 1 if x[1] != 1 or heads == 1 else None] for x in shapes), [0, 1]]


def _backward_sharding(*operands: Value | None, **_options: Any) -> list[Labels]:
    """The gradients of a single group of keys are sums over all heads."""
    labels = _sharding(*operands)
    return labels if labels[2][1] is not None else [own[:1] for own in labels]


_OPTIONS = "*, bool causal, float scale, bool varying"
ATTENTION = LibraryOp(
    f"Tensor q, Tensor k, Tensor v, Tensor? mask, {_OPTIONS}",
    run=attention,
    reference=_reference,
    results=_results,
    check=_check,
    layouts=lambda *operands, **_: [None] * len(operands),
    flops=lambda q, k, v, mask, causal, **_: _flops(q, v, (1, 1), causal),
    scratch=lambda usual, q, k, v, mask, **_: _scratch(usual, k, mask),
    sharding=_sharding,
    # Backends differ in the log-sum-exp of a hidden row. A wrong one shows in backward.
    undefined=lambda *_, **__: {1: slice(None)},
    remembers_operands=True,
).register()
ATTENTION_BACKWARD = LibraryOp(
    f"Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor? mask, {_OPTIONS}",
    run=attention_backward,
    reference=_backward_reference,
    results=lambda grad, q, k, v, *_, **__: [TensorType(x.shape, x.dtype) for x in (q, k, v)],
    check=_check_backward,
    layouts=_backward_layouts,
    flops=lambda grad, q, k, v, *_, causal, **__: _flops(q, v, (3, 2), causal),
    scratch=lambda usual, grad, q, k, *rest, **_: _scratch(usual, k, rest[-1]),
    sharding=_backward_sharding,
    doubt=_backward_doubt,
    remembers_operands=True,
).register()
