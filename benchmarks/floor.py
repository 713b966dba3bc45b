"""The floor of a step: the frozen GEMMs, forward and for the input gradient, plus the fastest attention."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from harness import device_ms, wall_ms
from torch.nn.attention import SDPBackend, sdpa_kernel
from workloads import Workload


def weight_shapes(config: Any) -> list[tuple[int, int]]:
    """Every frozen weight as (outputs, inputs), with the linears that share an input merged."""
    hidden, mlp = config.hidden_size, config.intermediate_size
    kv = hidden // config.num_attention_heads * config.num_key_value_heads
    block = [(hidden + 2 * kv, hidden), (hidden, hidden), (2 * mlp, hidden), (hidden, mlp)]
    return [*block * config.num_hidden_layers, (config.vocab_size, hidden)]


def _gemm_ms(config: Any, tokens: int, random: Callable[..., torch.Tensor], device: torch.device) -> float:
    shapes = weight_shapes(config)
    # Real-looking values matter: a GPU multiplies zeros faster.
    operands = {(n, k): (random(tokens, k), 0.02 * random(n, k), random(tokens, n)) for n, k in set(shapes)}

    def multiply() -> None:
        for shape in shapes:
            inputs, weight, gradient = operands[shape]
            F.linear(inputs, weight)
            torch.mm(gradient, weight)

    multiply()
    run: Callable[[], None] = multiply
    if device.type == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            multiply()
        run = graph.replay
        run()
    return statistics.median(wall_ms(run, device) for _ in range(5))


def _attention_ms(
    config: Any, workload: Workload, backend: SDPBackend, random: Callable[..., torch.Tensor], device: torch.device
) -> float:
    def heads(count: int) -> torch.Tensor:
        width = config.hidden_size // config.num_attention_heads
        return random(workload.rows, workload.longest, count, width).transpose(1, 2)

    query, gradient = heads(config.num_attention_heads).requires_grad_(), heads(config.num_attention_heads)
    key, value = (heads(config.num_key_value_heads).requires_grad_() for _ in range(2))

    def attend() -> None:
        for _ in range(config.num_hidden_layers):
            output = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
            torch.autograd.grad(output, (query, key, value), gradient)

    with sdpa_kernel(backend):
        attend()
        return device_ms(attend, device)


def measure_floor(config: Any, workload: Workload, device: torch.device) -> dict[str, Any]:
    random = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
    backends = [SDPBackend.FLASH_ATTENTION]
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0):
        backends.append(SDPBackend.CUDNN_ATTENTION)
    gemm = _gemm_ms(config, workload.rows * workload.longest, random, device)
    attention = {backend.name.lower(): _attention_ms(config, workload, backend, random, device) for backend in backends}
    return {"step_ms": gemm + min(attention.values()), "gemm_ms": gemm, "attention_ms": attention}
