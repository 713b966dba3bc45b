"""Running an annotated fusion on DTensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from distfuse.nvfuser.fusion import FusionDefinition
from distfuse.nvfuser.meshes import DeviceMesh, ParallelType, loops_of
from distfuse.nvfuser.table import need


def execute_with_dtensors(fd: FusionDefinition, in_dtensors: Sequence[Any]) -> list[Any]:
    """The outputs, as DTensors. A fusion without annotations takes them from the first inputs that it gets."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    values, given = fd.fusion.inputs(), {n: x for n, x in enumerate(in_dtensors) if isinstance(x, DTensor)}
    need(len(values) == len(in_dtensors), f"the fusion takes {len(values)} inputs, but got {len(in_dtensors)}")
    need(given, "execute_with_dtensors needs a DTensor among its inputs: for plain tensors, call fd.execute")
    builder, meshes = fd.fusion.builder, {}
    unannotated = not builder.annotations
    for n, x in given.items():
        need(values[n].is_tensor() and values[n].ndim == x.ndim, f"input {n} must be like {values[n]}, not {x.shape}")
        plain = all(type(placement) in (Replicate, Shard) for placement in x.placements)
        need(plain, f"input {n} must be sharded or replicated, but is {x.placements}: redistribute it")
        mesh = DeviceMesh(x.device_mesh.mesh)
        meshes[mesh] = x.device_mesh
        shards = [
            (p.dim % x.ndim, axis) for axis, p in enumerate(x.placements, -len(mesh.shape)) if isinstance(p, Shard)
        ]
        shards.sort()
        if unannotated:
            values[n].set_device_mesh(mesh)
            for splits, (dim, axis) in enumerate(shards):
                values[n].outer_split(dim + splits, mesh.shape[axis])
                values[n].axis(dim + splits).parallelize(ParallelType(axis))
        loops = loops_of(builder.inputs[n], builder.steps, builder.annotations)
        stated = [(loop.dim, loop.parallel.value) for loop in loops.axes if loop.parallel.value]
        need(
            stated == shards and loops.mesh in (mesh, *[None] * (not shards)),
            f"input {n} is {x.placements} on {mesh}, but the fusion has it on {loops.mesh}, sharded on the dimensions "
            f"{[dim for dim, _ in stated]}: redistribute it, or define the fusion again",
        )
        even = all(x.shape[dim] % loops.parts(dim) == 0 for dim in range(x.ndim))
        need(even, f"input {n} of shape {list(x.shape)} must divide evenly over {mesh}")
    with torch.no_grad():
        local = [x.to_local() if n in given else x for n, x in enumerate(in_dtensors)]
    outputs = fd.execute([x.wait() if n in given and hasattr(x, "wait") else x for n, x in enumerate(local)])

    results = []
    for n, (tensor, sharding) in enumerate(zip(outputs, fd.get_output_shardings())):
        mesh = sharding.mesh or next(iter(meshes))
        need(mesh in meshes, f"output {n} lies on {mesh}, which no input has: call fd.execute for its local tensor")
        found = sharding.shards or (None,) * len(mesh.shape)
        outers = [1] * tensor.dim()
        for shard, size in zip(found, mesh.shape):
            if shard and size > 1:
                cure = "annotate it with set_device_mesh, and shard it with outer_split"
                need(shard.outer == outers[shard.dim], f"output {n} is interleaved in a way that no Shard is: {cure}")
                outers[shard.dim] *= size
        placements = [Shard(shard.dim) if shard else Replicate() for shard in found]
        results.append(DTensor.from_local(tensor, meshes[mesh], placements, run_check=False))
    return results
