"""Times attention over a packed row of chats, forward and backward, against flash's variable-length kernel."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from harness import default_device, device_ms, make_report, positive, write_report
from torch import Tensor

from distfuse.capture.packing.layout import Layout, Sight
from distfuse.compile.library.attention import attention, attention_backward
from distfuse.compile.passes.packing import UNIT
from distfuse.kernels.mask_tiles import SPAN_ROWS
from distfuse.kernels.masks import forget_masks

ERROR_LIMIT = 0.02
# Heads of queries and of keys, their size, layers, and the rows of a batch with their least and greatest length.
SIZES = {
    "ragged-1b": (32, 8, 64, 16, 8, 64, 768),
    "ragged-8b": (32, 8, 128, 32, 8, 64, 768),
    "qwen-chat": (14, 2, 64, 24, 4, 32, 320),
    "tiny": (2, 1, 16, 1, 3, 5, 30),
}

# From [tokens, heads, size] queries, keys, values and the result's gradient: the result and the three gradients.
Attention = Callable[[Tensor, Tensor, Tensor, Tensor], Sequence[Tensor]]


def packed(lengths: list[int], size: int, device: torch.device) -> Attention:
    layout = Layout.of(np.arange(max(lengths)) < np.array(lengths)[:, None])
    table = torch.from_numpy(layout.table([Sight.causal(*layout.live.shape)], size))
    spans = table[2 * size : (2 + SPAN_ROWS) * size].view(1, 1, SPAN_ROWS, size).to(device, copy=True)
    options: dict[str, Any] = {"causal": False, "scale": None, "varying": True, "kernels": True}

    def run(*operands: Tensor) -> Sequence[Tensor]:
        q, k, v, grad = (x[None].transpose(1, 2) for x in operands)
        out, lse = attention(q, k, v, spans, **options)
        return [x[0].transpose(0, 1) for x in (out, *attention_backward(grad, q, k, v, out, lse, spans, **options))]

    return run


def rival(lengths: list[int], device: torch.device) -> Attention:
    """A CPU has no such kernel, and takes the rows one by one."""
    ends, longest = torch.tensor([0, *lengths], device=device).cumsum(0, dtype=torch.int32), max(lengths)

    def run(*operands: Tensor) -> Sequence[Tensor]:
        *leaves, grad = (x[: sum(lengths)].detach().requires_grad_() for x in operands)
        if device.type == "cuda":
            out = torch.ops.aten._flash_attention_forward(*leaves, ends, ends, longest, longest, 0.0, True, False)[0]
        else:
            rows = zip(*(x.transpose(0, 1).split(lengths, 1) for x in leaves))
            outs = [F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True) for q, k, v in rows]
            out = torch.cat(outs, 1).transpose(0, 1)
        return out.detach(), *torch.autograd.grad(out, leaves, grad)

    return run


def measure(name: str, batches: int, device: torch.device) -> dict[str, Any]:
    """All layers of a step, so that listing the mask's tiles counts once."""
    heads, groups, width, layers, rows, shortest, longest = SIZES[name]
    generator, times, error = torch.Generator().manual_seed(1), {"distfuse": 0.0, "flash": 0.0}, 0.0
    for _ in range(batches):
        lengths = torch.randint(shortest, longest + 1, (rows,), generator=generator).tolist()
        size = -(-sum(lengths) // UNIT) * UNIT
        operands = [torch.randn(size, n, width, device=device).bfloat16() for n in (heads, groups, groups, heads)]
        systems = {"distfuse": packed(lengths, size, device), "flash": rival(lengths, device)}
        for ours, theirs in zip(*(run(*operands) for run in systems.values())):
            error = max(float((ours[: len(theirs)] - theirs).float().norm() / theirs.float().norm()), error)
        for system, run in systems.items():
            forget_masks()
            times[system] += device_ms(lambda: [run(*operands) for _ in range(layers)], device) / batches  # noqa: B023
    return {"workload": name, "error": error, "ms": times}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=SIZES, default=[*SIZES][:-1])
    parser.add_argument("--batches", type=positive, default=8)
    parser.add_argument("--json", type=Path, metavar="FILE")
    options, device, rows = parser.parse_args(), default_device(), []
    for name in options.workloads:
        if not (row := measure(name, options.batches, device))["error"] <= ERROR_LIMIT:
            sys.exit(f"error: the results of {name} are {row['error']:.1%} apart, so their times would mean nothing.")
        print(f"{name:<12}" + "".join(f"{system:>10} {ms:7.2f} ms a step" for system, ms in row["ms"].items()))
        rows.append(row)
    if options.json:
        write_report(options.json, make_report("attention", device, rows=rows))


if __name__ == "__main__":
    main()
