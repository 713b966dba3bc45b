"""Times single fusions, forward and backward, against torch.compile and the speed of a device copy.

The two hand-written loss kernels are also timed alone, with their own launch settings and with others.
"""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from harness import BenchmarkError, default_device, device_ms, make_report, positive, write_report
from torch import Tensor

import distfuse
from distfuse.kernels import cross_entropy

# A few roundings to bf16, whose last bit is worth 0.4% to 0.8%.
ERROR_LIMIT = 0.02


@dataclass(frozen=True)
class Sizes:
    rows: int
    length: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    vocabulary: int
    # Inputs rotate through this many bytes, several times a GPU's L2 cache, so that each call reads from memory.
    rotated_bytes: int


SIZES = {"8b": Sizes(2, 2048, 4096, 14336, 32, 8, 128256, 2**29), "tiny": Sizes(2, 8, 64, 96, 4, 2, 200, 2**14)}


def norm(x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    wide = x.float()
    return (weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-5)).to(x.dtype),)


def swiglu(gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
    return (F.silu(gate) * up,)


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return x * cos + torch.cat((-second, first), dim=-1) * sin

    return rotate(query), rotate(key)


def loss(logits: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
    return (F.cross_entropy(logits.float(), labels),)


FUSIONS: dict[str, Callable[..., tuple[Tensor, ...]]] = {"norm": norm, "swiglu": swiglu, "rotary": rotary, "loss": loss}
COMPILERS: dict[str, Callable[[Any], Any]] = {
    "distfuse": lambda function: distfuse.jit(function, strict=True),
    "inductor": lambda function: torch.compile(function, dynamic=False, fullgraph=True),
    "eager": lambda function: function,
}


LOSS_KERNELS = ("chunked-loss", "loss-statistics")
# Logits in a block, warps and stages. With one stage, nothing is loaded ahead.
OTHER_SETTINGS = [
    (16384, 32, 1),
    (16384, 32, 3),
    (16384, 16, 4),
    (32768, 32, 3),
    (8192, 32, 6),
    (8192, 16, 4),
    (8192, 8, 3),
    (4096, 8, 1),
]


def make_inputs(name: str, sizes: Sizes, device: torch.device) -> list[Tensor]:
    def frozen(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    tokens, width = (sizes.rows, sizes.length), sizes.hidden // sizes.heads
    match name:
        case "norm":
            return [frozen(*tokens, sizes.hidden).requires_grad_(), frozen(sizes.hidden)]
        case "swiglu":
            return [frozen(*tokens, sizes.mlp).requires_grad_() for _ in range(2)]
        case "rotary":
            heads = [frozen(*tokens, n, width).transpose(1, 2).requires_grad_() for n in (sizes.heads, sizes.kv_heads)]
            return [*heads, frozen(sizes.length, width), frozen(sizes.length, width)]
    logits = frozen(math.prod(tokens), sizes.vocabulary).requires_grad_()
    return [logits, torch.randint(sizes.vocabulary, logits.shape[:1], device=device)]


def trained(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [tensor for tensor in inputs if tensor.requires_grad]


def total_bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def least_bytes(name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> dict[str, int]:
    """What any implementation must read and write, each tensor once. Whatever else it moves counts against it."""
    forward = total_bytes(inputs) + total_bytes(outputs)
    # The rotation is linear, so its backward needs the angles but not the query and key.
    written = 0 if name == "rotary" else total_bytes(trained(inputs))
    return {"forward": forward, "backward": forward + written}


def copy_speed(sizes: Sizes, device: torch.device) -> float:
    """Bytes read and written in a millisecond."""
    source = torch.randn(sizes.rotated_bytes // 4, device=device)
    target = source.clone()
    return 10 * 2 * source.nbytes / device_ms(lambda: [target.copy_(source) for _ in range(10)], device)


def largest_error(function: Any, compiled: Any, inputs: list[Tensor], gradients: list[Tensor]) -> float:
    """Over outputs and gradients, against the plain function in fp32."""
    wide = [x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs]
    results = []
    for candidate, arguments in [(compiled, inputs), (function, wide)]:
        outputs = candidate(*arguments)
        seeds = [gradient.to(output.dtype) for gradient, output in zip(gradients, outputs)]
        results.append([*(x.detach() for x in outputs), *torch.autograd.grad(outputs, trained(arguments), seeds)])
    return float(torch.stack([(ours - right).norm() / right.norm() for ours, right in zip(*results)]).max())


def measure(name: str, system: str, sizes: Sizes, calls: int, device: torch.device) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    function, compiled = FUSIONS[name], COMPILERS[system](FUSIONS[name])
    inputs = [make_inputs(name, sizes, device)]
    inputs += [make_inputs(name, sizes, device) for _ in range(max(1, sizes.rotated_bytes // total_bytes(inputs[0])))]
    with torch.no_grad():
        gradients = [[torch.randn_like(output) for output in function(*arguments)] for arguments in inputs]
    error = largest_error(function, compiled, inputs[0], gradients[0])
    if not error <= ERROR_LIMIT:
        raise BenchmarkError(f"{name} under {system} is {error:.1%} off fp32, so its time would mean nothing.")

    turns = [call % len(inputs) for call in range(calls)]
    outputs: list[Any] = []

    def forward() -> None:
        # Kept for the backward, which also makes every call write to other memory.
        outputs[:] = [compiled(*inputs[turn]) for turn in turns]

    def backward() -> None:
        for turn, output in zip(turns, outputs):
            torch.autograd.grad(output, trained(inputs[turn]), gradients[turn])
        outputs.clear()

    forward()
    backward()
    moved = least_bytes(name, inputs[0], gradients[0])
    return [
        {"fusion": name, "system": system, "direction": direction, "error": error, "bytes": moved[direction]}
        | {"ms": device_ms(work, device) / calls}
        for direction, work in [("forward", forward), ("backward", backward)]
    ]


def measure_kernel(
    name: str, other: tuple[int, int, int] | None, sizes: Sizes, calls: int, device: torch.device
) -> list[dict[str, Any]]:
    """On half of the tokens at a time, as a chunk has. The chunked kernel overwrites its logits with their gradient."""
    torch.manual_seed(0)
    rows, overwrites = sizes.rows * sizes.length // 2, name == "chunked-loss"
    padded = torch.randn(2, rows, -(-sizes.vocabulary // 64) * 64, dtype=torch.bfloat16, device=device)
    chunks, labels = padded[..., : sizes.vocabulary], torch.randint(sizes.vocabulary, (rows,), device=device)
    losses, options = torch.empty(rows, device=device), cross_entropy.LossOptions(-100, 0.0, 1.0, 0.0)

    def run(logits: Tensor) -> Sequence[Any]:
        if not overwrites:
            return cross_entropy.softmax_statistics(logits[None], None, 1.0, 0.0, spread=False)[:2]
        cross_entropy.cross_entropy(logits, labels, None, None, losses, options, gain=1.0)
        return losses, logits

    wide = chunks[0].float().requires_grad_()
    right_losses = F.cross_entropy(wide, labels, reduction="none")
    of_gradient = right_losses, *torch.autograd.grad(right_losses.sum(), wide)
    right = of_gradient if overwrites else (wide.amax(1), wide.logsumexp(1) - wide.amax(1))
    settings = cross_entropy.launch_settings(chunks[0], overwrites, weighted=False)
    settings |= zip(("BLOCK", "warps", "STAGES"), other or ())
    with torch.no_grad(), mock.patch.object(cross_entropy, "launch_settings", lambda *_: settings):
        error = float(torch.stack([(ours - x).norm() / x.norm() for ours, x in zip(run(chunks[0]), right)]).max())
        if not error <= ERROR_LIMIT:
            raise BenchmarkError(f"{name} with {settings} is {error:.1%} off fp32, so its time would mean nothing.")
        ms = device_ms(lambda: [run(chunks[call % 2]) for call in range(calls)], device) / calls
    system = "/".join(map(str, other)) if other else "distfuse"
    row = {"fusion": name, "system": system, "direction": "both" if overwrites else "forward", "settings": settings}
    return [row | {"error": error, "bytes": chunks[0].nbytes * (1 + overwrites), "ms": ms}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fusions", nargs="+", choices=[*FUSIONS, *LOSS_KERNELS], default=[*FUSIONS, *LOSS_KERNELS])
    parser.add_argument("--sweep", action="store_true", help="time the loss kernels with other launch settings too")
    parser.add_argument("--systems", nargs="+", choices=COMPILERS, default=["distfuse", "inductor"])
    parser.add_argument("--sizes", choices=SIZES, default="8b")
    parser.add_argument("--calls", type=positive, default=10, help="timed calls in each direction")
    parser.add_argument("--json", type=Path, help="write the report here, anew after each fusion")
    options = parser.parse_args()
    device, sizes = default_device(), SIZES[options.sizes]

    speed = copy_speed(sizes, device)
    print(f"A copy on the {device.type} moves {speed / 1e6:.0f} GB/s, read and written.")
    rows, failures = [], []
    for name in options.fusions:
        variants: list[Any] = options.systems if name in FUSIONS else [None, *OTHER_SETTINGS * options.sweep]
        for variant in variants:
            try:
                measured = (measure if name in FUSIONS else measure_kernel)(name, variant, sizes, options.calls, device)
            except BenchmarkError as error:
                failures.append(str(error))
                measured = []
            for row in measured:
                rows.append(row | {"share_of_copy": row["bytes"] / row["ms"] / speed})
                print(
                    f"{name:<15} {row['system']:<10} {row['direction']:<9} {1e3 * row['ms']:9.1f} us "
                    f"{row['bytes'] / 1e6:9.2f} MB {rows[-1]['share_of_copy']:7.1%} of the copy's speed",
                    flush=True,
                )
            if options.json:
                content = {"sizes": options.sizes, "copy_gb_per_s": speed / 1e6, "rows": rows, "failures": failures}
                write_report(options.json, make_report("fusions", device, **content))
    if failures:
        sys.exit("error: " + "\n".join(failures))


if __name__ == "__main__":
    main()
