"""The gated delta rule, the recurrence of Gated DeltaNet. Each head has a state S, and for each token in turn:

    S *= exp(log_decay);  S += outer(k, beta * (v - k @ S));  out = q @ S

q and k are [B, H, L, K], and v is [B, H, L, V], all dense in the memory order [B, L, H, size]. `log_decay` and `beta`
are [B, L, H] and states are [B, H, K * V], in at least float32. A `log_decay` of -inf starts a new sequence.
"""

from typing import Any

import torch
from torch import Tensor

from distfuse.compile.errors import InvalidGraph
from distfuse.compile.extents import Shape
from distfuse.compile.ir import TensorType, Value
from distfuse.compile.library.table import TOKEN_MAJOR, LibraryOp, aligned, private_autograd, widened
from distfuse.compile.ops import same_shape
from distfuse.compile.tensors import dense_strides
from distfuse.kernels import delta_rule as kernel

_CHUNK = 64


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    initial: Tensor | None,
    *,
    final: bool,
    kernels: bool,
) -> list[Tensor | None]:
    """The output, and if `final`, the last state."""
    if not (kernels and _suits_kernels(k, v)):
        return _reference(q, k, v, log_decay, beta, initial, final=final)
    state = beta.new_empty(*k.shape[:2], k.shape[3] * v.shape[3]) if final else None
    return [kernel.forward(*_by_tokens(q, k, v, log_decay, beta, initial, state)).transpose(1, 2), state]


def delta_rule_backward(*operands: Any, kernels: bool) -> list[Tensor | None]:
    """From the gradients of the two results and the operands of `delta_rule`, the gradients of those operands."""
    if not (kernels and _suits_kernels(*operands[3:5])):
        return _backward_reference(*operands)
    gradients: list[Any] = kernel.backward(*_by_tokens(*operands))
    return [*(x.transpose(1, 2) for x in gradients[:3]), *gradients[3:]]


def _suits_kernels(k: Tensor, v: Tensor) -> bool:
    return k.dtype != torch.float64 and k.shape[3] <= kernel.LARGEST_HEAD and k.numel() > 0 and v.numel() > 0


def _by_tokens(*tensors: Tensor | None) -> list[Any]:
    return [None if x is None else aligned((x.transpose(1, 2) if x.dim() == 4 else x).contiguous()) for x in tensors]


def _chunk(
    q: Tensor, k: Tensor, v: Tensor, logs: Tensor, beta: Tensor, state: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """As in `kernels/delta_rule.py`, whose products take their operands in `dtype`."""

    def times(a: Tensor, b: Tensor) -> Tensor:
        return widened(a.to(dtype)) @ widened(b.to(dtype))

    length = k.shape[2]
    decays = logs.expand(-1, -1, -1, length).tril(-1).cumsum(2).exp().tril()
    rise, fall = logs.cumsum(2).exp(), decays[:, :, -1, :, None]
    system, identity = (beta * times(k, k.mT) * decays).tril(-1), torch.eye(length, dtype=v.dtype, device=v.device)
    inverse = torch.linalg.solve_triangular(system + identity, identity, upper=False)
    update = times(inverse, beta * (v - rise * times(k, state)))
    out = rise * times(q, state) + times(times(q, k.mT) * decays, update)
    return out, rise[:, :, -1:] * state + times(k.mT, fall * update)


def _reference(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, initial: Tensor | None, *, final: bool
) -> list[Tensor | None]:
    shape = *k.shape[:2], k.shape[3], v.shape[3]
    state, outs = beta.new_zeros(shape) if initial is None else initial.view(shape), []
    operands = *map(widened, (q, k, v)), log_decay.mT[..., None], beta.mT[..., None]
    with torch.autocast(q.device.type, enabled=False):
        for own_q, own_k, own_v, logs, rate in zip(*(x.split(_CHUNK, 2) for x in operands)):
            out, state = _chunk(own_q, own_k, own_v, logs, rate, state, v.dtype)
            outs.append(out.transpose(1, 2).to(v.dtype))
    return [torch.cat(outs, 1).contiguous().transpose(1, 2), state.flatten(2).contiguous() if final else None]


def _backward_reference(grad: Tensor, d_final: Tensor | None, *operands: Any) -> list[Tensor | None]:
    with private_autograd():
        leaves: list[Any] = [None if x is None else x.detach().requires_grad_() for x in operands]
        results: list[Any] = _reference(*leaves, final=True)
        upstream = [grad] if d_final is None else [grad, d_final]
        gradients = torch.autograd.grad(results[: len(upstream)], [x for x in leaves if x is not None], upstream)
    dense = _by_tokens(*gradients)
    return [*(x.transpose(1, 2) for x in dense[:3]), *dense[3:], None][:6]


def _check(q: Value, k: Value, v: Value, log_decay: Value, beta: Value, _initial: Value | None, **_: bool) -> None:
    heads = q.rank == v.rank == 4 and q.dtype == k.dtype == v.dtype
    heads = heads and same_shape(q.shape, k.shape) and same_shape(k.shape[:3], v.shape[:3])
    if not (heads and all(same_shape(x.shape, (k.shape[0], k.shape[2], k.shape[1])) for x in (log_decay, beta))):
        raise InvalidGraph(f"the delta rule needs operands that agree, not {q}, {k}, {v}, {log_decay} and {beta}")


def _results(_q: Value, k: Value, v: Value, _logs: Value, beta: Value, _: Any, final: bool) -> list[TensorType | None]:
    state = TensorType((*k.shape[:2], k.shape[3] * v.shape[3]), beta.dtype)
    return [TensorType(v.shape, v.dtype), state if final else None]


def _layouts(*operands: Value | None, **_options: bool) -> list[Shape | None]:
    return [dense_strides(x.shape, TOKEN_MAJOR if x.rank == 4 else None) if x else None for x in operands]


_OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor log_decay, Tensor beta, Tensor? initial"
DELTA_RULE = LibraryOp(
    f"{_OPERANDS}, *, bool final",
    run=delta_rule,
    reference=_reference,
    results=_results,
    check=_check,
    layouts=_layouts,
    flops=lambda q, k, v, *_, **__: 6 * k.numel * v.shape[3],
).register()
DELTA_RULE_BACKWARD = LibraryOp(
    f"Tensor grad, Tensor? d_final, {_OPERANDS}",
    run=delta_rule_backward,
    reference=_backward_reference,
    results=lambda grad, d_final, *operands: [None if x is None else TensorType(x.shape, x.dtype) for x in operands],
    check=lambda grad, d_final, *operands: _check(*operands),
    layouts=_layouts,
    flops=lambda grad, d_final, q, k, v, *_: 16 * k.numel * v.shape[3],
).register()
