"""Times FusionDefinition: a cached call, a new definition, a sum of products, and re-created attention on a mesh."""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from harness import clock, device_ms, make_report, positive, write_report

import distfuse
from distfuse import DataType, FusionDefinition, ParallelType

# For each size: the sum's count, rows and columns; and attention's length.
SIZES = {"full": ((1025, 256, 1024), 1024), "tiny": ((33, 16, 24), 16)}
HEADS = 12


def host_us(work: Callable[[], object], calls: int, device: torch.device) -> float:
    """The median over short bursts, so that the device's queue never fills."""
    work()
    bursts = []
    for _ in range(max(1, calls // 100)):
        start = clock(device)
        for _ in range(100):
            work()
        bursts.append(1e6 * (time.perf_counter() - start) / 100)
    return statistics.median(bursts)


def twenty_ops() -> FusionDefinition:
    """A residual, a layer norm and a SiLU gate."""
    with FusionDefinition() as fd:
        ops = fd.ops
        x, residual = (fd.define_tensor([-1, 256], contiguity=True, dtype=DataType.BFloat16) for _ in range(2))
        weight = fd.define_tensor([256], contiguity=True, dtype=DataType.BFloat16)
        total = ops.add(ops.cast(x, DataType.Float), ops.cast(residual, DataType.Float))
        mean = ops.div(ops.sum(total, dims=[1], keepdim=True), fd.define_scalar(256.0))
        centred = ops.sub(total, mean)
        variance = ops.div(ops.sum(ops.mul(centred, centred), dims=[1], keepdim=True), fd.define_scalar(256.0))
        normed = ops.mul(centred, ops.rsqrt(ops.add(variance, fd.define_scalar(1e-5))))
        y = ops.mul(normed, ops.broadcast(weight, is_broadcast_dim=[True, False]))
        gate = ops.reciprocal(ops.add(ops.exp(ops.neg(y)), fd.define_scalar(1.0)))
        fd.add_output(ops.cast(ops.mul(y, gate), dtype=DataType.BFloat16))
    return fd


def overheads(calls: int, device: torch.device) -> dict[str, Any]:
    inputs = [torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in [(64, 256), (64, 256), (256,)]]
    fd, (x, residual, weight) = twenty_ops(), (x.float() for x in inputs)
    fd.validate(inputs, [F.silu(F.layer_norm(x + residual, [256], weight)).bfloat16()])
    return {
        "kernels": len(distfuse.explain(fd).fusions),
        "execute_us": host_us(lambda: fd.execute(inputs), calls, device),
        "recreate_and_execute_us": host_us(lambda: twenty_ops().execute(inputs), calls, device),
    }


def sum_of_products(count: int, m: int, n: int, device: torch.device) -> dict[str, Any]:
    a, b = torch.randn(count, m, 1, device=device), torch.randn(count, 1, n, device=device)
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.sum(fd.ops.matmul(fd.from_pytorch(a), fd.from_pytorch(b)), [0]))
    fd.validate([a, b], [a[:, :, 0].T @ b[:, 0]])
    (graph,) = distfuse.explain(fd).graphs
    found: dict[str, Any] = {"gemms": graph.stages["forward"].count("= matmul("), "kernels": len(graph.fusions)}
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        fd.execute([a, b])
        found["peak_mib"] = (torch.cuda.max_memory_allocated(device) - before) / 2**20
    found["ms"] = device_ms(lambda: fd.execute([a, b]), device)
    return found | {"eager_ms": device_ms(lambda: (a @ b).sum(0), device)}


class Attention(FusionDefinition):
    def __init__(self, shape: list[int]) -> None:
        super().__init__()
        self.shape = shape

    def definition(self) -> None:
        self.inputs = [self.define_tensor(self.shape, contiguity=True, dtype=DataType.BFloat16) for _ in range(4)]
        q, k, v, grad = self.inputs
        p, causal = self.define_scalar(0.0), self.define_scalar(True)
        out, lse, seed, offset = self.ops.sdpfa_fwd(q, k, v, p, causal, scale=None)
        for result in (out, *self.ops.sdpfa_bwd(grad, q, k, v, out, lse, p, causal, seed, offset, scale=None)):
            self.add_output(result)

    def multidevice_schedule(self) -> None:
        mesh = self.sched._create_device_mesh(range(self.shape[0]))
        for tensor in self.inputs:
            self.sched._set_device_mesh(tensor, mesh)
            self.sched.parallelize(tensor, 0, ParallelType.mesh_x)


def memory_mib(device: torch.device) -> dict[str, float]:
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return {
        "host": resident / 2**20,
        "device": torch.cuda.memory_reserved(device) / 2**20 if device.type == "cuda" else 0,
    }


def attention(ranks: int, length: int, steps: int, device: torch.device) -> dict[str, Any]:
    shape = [ranks, 2, HEADS // ranks, length, 64]
    inputs = [torch.randn(1, *shape[1:], device=device, dtype=torch.bfloat16) for _ in range(4)]
    q, k, v, grad = (x[0].float().requires_grad_() for x in inputs)
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    want = [x[None] for x in (out, *torch.autograd.grad(out, (q, k, v), grad))]
    torch.testing.assert_close([x.float() for x in Attention(shape).execute(inputs)], want, rtol=3e-2, atol=3e-2)
    for _ in range(10):
        Attention(shape).execute(inputs)
    start, before = clock(device), memory_mib(device)
    for _ in range(steps):
        Attention(shape).execute(inputs)
    found = {"ranks": ranks, "steps": steps, "step_ms": 1e3 * (clock(device) - start) / steps}
    found |= {f"{place}_growth_mib": held - before[place] for place, held in memory_mib(device).items()}
    return found | {"compilations": distfuse.explain(Attention(shape)).compilations}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", choices=SIZES, default="full")
    parser.add_argument("--calls", type=positive, default=1000, help="timed calls of each kind")
    parser.add_argument("--json", type=Path, help="write the report here")
    options = parser.parse_args()
    world, (sum_sizes, length) = distfuse.init(), SIZES[options.sizes]
    if HEADS % world.size:
        sys.exit(f"error: {HEADS} heads do not divide among {world.size} ranks. Start 1, 2, 3, 4, 6 or 12.")
    rows = {"attention": attention(world.size, length, options.calls, world.device)}
    if world.size == 1:  # Ranks that share a host would disturb each other's clocks.
        rows["overheads"] = overheads(options.calls, world.device)
        rows["sum_of_products"] = sum_of_products(*sum_sizes, world.device)
    if world.rank == 0:
        for name, row in rows.items():
            print(f"{name:<16}", ", ".join(f"{key} {value:.4g}" for key, value in row.items()))
        if options.json:
            write_report(options.json, make_report("definition", world.device, sizes=options.sizes, **rows))


if __name__ == "__main__":
    main()
