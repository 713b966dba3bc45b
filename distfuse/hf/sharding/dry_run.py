"""One rank's memory and collectives on a mesh of any size, from an eager dry run in this process."""

from __future__ import annotations

import copy
import math
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from distfuse.internals import distributed_api as api
from distfuse.mesh import axes


@dataclass(frozen=True)
class Traffic:
    axis: str
    op: str
    calls: int
    bytes: int  # Of the whole tensors: an all-gather's output, a reduce-scatter's input.


@dataclass(frozen=True)
class Estimate:
    """Bytes on one rank, for one forward and backward. A compiled step has a `memory_plan`."""

    mesh: Mapping[str, int]
    rank: int
    parameters: int
    gradients: int
    optimizer: int  # AdamW's two moments.
    working: int  # The peak of all else: activations, gathered weights, buffers of collectives, gradients.
    collectives: tuple[Traffic, ...]
    memory_plan: tuple[str, ...] = ()

    @property
    def peak(self) -> int:
        return self.parameters + self.optimizer + self.working

    def __str__(self) -> str:
        memory = {"parameters": self.parameters, "optimizer": self.optimizer, "working": self.working}
        lines = [f"rank {self.rank} of {axes.spell(self.mesh)}", *self.memory_plan]
        lines += ["memory" if self.memory_plan else "memory, without jit"]
        lines += [f"  {name:<32}{size / 2**20:>14,.2f} MiB" for name, size in (memory | {"peak": self.peak}).items()]
        lines += ["collectives per step"]
        lines += [
            f"  {t.axis:<6}{t.op:<16}{t.calls:>8} x{t.bytes / 2**20:>14,.2f} MiB in all" for t in self.collectives
        ]
        return "\n".join(lines)


def without_memory(model: nn.Module) -> nn.Module:
    """A copy on the meta device."""
    stand_ins: dict[int, Any] = {id(b): b.to("meta") for b in model.buffers()}
    stand_ins |= {id(p): nn.Parameter(p.detach().to("meta"), p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, stand_ins)


def dry_run(
    model: nn.Module, sizes: Mapping[str, int], inputs: Mapping[str, Tensor], rank: int, plan: Mapping[str, str] | None
) -> Estimate:
    from torch.distributed.device_mesh import init_device_mesh

    from distfuse.hf.sharding.apply import lay_out  # It imports Dynamo.

    if dist.is_initialized():
        raise RuntimeError("estimate imagines a job of its own. Call it in a process that has not called init().")
    model, imagined = without_memory(model), api.imagined_tensors()

    def read(slot: tuple[nn.Module, str], index: tuple[slice, ...]) -> Tensor:
        tensor = getattr(*slot)
        shape = [len(range(extent)[part]) for extent, part in zip(tensor.shape, index)]
        with imagined:
            return torch.empty((*shape, *tensor.shape[len(index) :]), dtype=tensor.dtype, device="cpu")

    calls: list[api.CollectiveCall] = []
    with api.imagined_job(rank, math.prod(sizes.values())):
        grid = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        lay_out(model, grid, plan, lambda: read, inspect_values=False)  # A mesh needs its real tensor of ranks.
        with imagined:
            batch = {name: torch.empty(t.shape, dtype=t.dtype, device="cpu") for name, t in inputs.items()}
            held = [api.local_tensor(parameter) for parameter in model.parameters()]
            memory = _Memory(held)
            with api.Spy(memory.note, calls.append):
                output = model(**batch)
                loss = output if isinstance(output, Tensor) else getattr(output, "loss", None)
                if loss is None:
                    raise ValueError("The model returned no loss. Pass its labels among the inputs.")
                loss.sum().backward()
            trained = sum(api.local_tensor(p).nbytes for p in model.parameters() if p.requires_grad)
    totals: dict[tuple[str, str], list[int]] = {}
    for call in calls:
        places = np.unravel_index(call.members, tuple(sizes.values()))
        along = "+".join(axis for axis, place in zip(sizes, places) if len(set(place)) > 1)
        totals.setdefault((along, call.op), []).append(call.numel * call.dtype.itemsize)
    traffic = tuple(Traffic(axis, op, len(each), sum(each)) for (axis, op), each in sorted(totals.items()))
    return Estimate(sizes, rank, sum(t.nbytes for t in held), trained, 2 * trained, memory.peak, traffic)


class _Memory:
    """The peak of the storages that ops have made. FSDP frees and refills its own by resizing them."""

    def __init__(self, counted_elsewhere: list[Tensor]) -> None:
        self.known = {id(storage): storage for storage in map(Tensor.untyped_storage, counted_elsewhere)}
        self.live: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self.peak = self.bound = 0

    def note(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        key = id(storage)
        if key in self.known:
            return
        self.live.setdefault(key, weakref.ref(storage, lambda _: self.live.pop(key, None)))
        self.bound += storage.nbytes()
        if self.bound > 1.005 * self.peak:  # Counting is slow, so only when the peak may have grown by half a percent.
            self.bound = sum(s.nbytes() for ref in list(self.live.values()) if (s := ref()) is not None)
            self.peak = max(self.peak, self.bound)
