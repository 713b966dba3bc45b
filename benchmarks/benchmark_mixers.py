"""Times, forward and backward, the delta rule and attention with a soft cap, beside flash attention without one."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from harness import default_device, device_ms, make_report, write_report
from torch.nn.attention import SDPBackend, sdpa_kernel

from distfuse.compile.library.delta_rule import delta_rule, delta_rule_backward
from distfuse.compile.library.modified_attention import modified_attention, modified_attention_backward

# Rows, length, heads and their size.
SIZES = {"heads-128": (2, 2048, 16, 128), "heads-256": (2, 2048, 8, 256), "tiny": (1, 40, 2, 16)}


def mixers(shape: tuple[int, ...], device: torch.device) -> dict[str, Callable[[], Any]]:
    q, k, v, grad = (F.normalize(torch.randn(shape, device=device), dim=3).bfloat16().transpose(1, 2) for _ in range(4))
    rates = torch.rand(shape[:3], device=device)
    others = None, None, None, torch.ones(1, 1, shape[1], shape[1], dtype=torch.bool, device=device).tril()
    options: dict[str, Any] = {"causal": False, "scale": 1.0, "cap": 50.0, "dropout": 0.0, "kernels": True}
    recurrence: Any = q, k, v, -rates, rates, None

    def flash() -> None:
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            out = F.scaled_dot_product_attention(leaves[0], leaves[1], leaves[2], is_causal=True)
        torch.autograd.grad(out, leaves, grad)

    def capped() -> None:
        results = modified_attention(q, k, v, *others, **options)
        modified_attention_backward(grad, q, k, v, *results, *others, learnt=False, **options)

    def recurrent() -> None:
        delta_rule(q, k, v, -rates, rates, None, final=False, kernels=True)
        delta_rule_backward(grad, None, *recurrence, kernels=True)

    return {"flash": flash, "soft cap": capped, "delta rule": recurrent}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=SIZES, default=[*SIZES][:-1])
    parser.add_argument("--json", type=Path, metavar="FILE")
    options, device, rows = parser.parse_args(), default_device(), []
    for name in options.workloads:
        times = {mixer: device_ms(run, device) for mixer, run in mixers(SIZES[name], device).items()}
        print(f"{name:<12}" + "".join(f"{mixer:>12} {ms:7.3f} ms" for mixer, ms in times.items()), flush=True)
        rows.append({"workload": name, "ms": times})
    if options.json:
        write_report(options.json, make_report("mixers", device, rows=rows))


if __name__ == "__main__":
    main()
