"""A two-rank program that goes wrong in the way its argument names. The tests of failure start it."""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist

import distfuse
from distfuse.internals.distributed_api import labelled


def fault():
    print(f"fault at {time.time()}", flush=True)


def swapped_in_a_graph(x, rank):
    def sums(a, b):
        if rank:
            dist.all_reduce(a)
            dist.all_reduce(b)
        else:
            dist.all_reduce(b)
            dist.all_reduce(a)
        return a - b

    return distfuse.jit(sums, strict=True)(x, 2 * x)


def swapped_in_a_definition(x, rank):
    mesh = distfuse.multidevice.DeviceMesh([0, 1])
    with distfuse.FusionDefinition() as fd:
        value = fd.define_tensor([2, 4])
        value.set_device_mesh(mesh)
        value.axis(0).parallelize(distfuse.ParallelType.mesh_x)
        for op in [fd.ops.sin, fd.ops.cos][:: 1 if rank else -1]:
            fd.add_output(fd.ops.sum(op(value), [0]))
    return fd.execute([x[None]])


def in_a_step(case, axis, rank):
    import pytest

    from distfuse.compile.runtime import collectives
    from tests.mesh.test_sharding import EXPERTS, lora_model
    from tests.replaying import allow_replays
    from tests.support import llama, tokens

    def die(_started):
        fault()
        os.kill(os.getpid(), signal.SIGKILL)

    allow_replays(patch := pytest.MonkeyPatch(), op_by_op=True)
    model = lora_model("qwen3_moe", **EXPERTS) if axis == "ep" else llama(layers=2, target_modules=["o_proj"])
    distfuse.jit(distfuse.shard(model, distfuse.device_mesh(**{axis: 2})))
    if rank and case == "replayed":  # Only a replay comes by this, between a collective's start and its end.
        postpone = collectives.postpone
        patch.setattr(collectives, "postpone", lambda start, *rest: postpone(lambda x: die(start(x)), *rest))
    for step in range(8):
        if rank and (case, step) == ("tiers", 1):
            model.base_model.model.model.layers[0].register_forward_hook(lambda *_: None)
            fault()
        model(**{name: x % 100 for name, x in tokens().items()}).loss.backward()


def main(case):
    if case == "absent" and "1" in (os.environ.get("OMPI_COMM_WORLD_RANK"), os.environ.get("SLURM_PROCID")):
        time.sleep(120)
    world = distfuse.init(timeout=4 if case == "absent" else None)
    x = torch.ones(4, device=world.device)
    for _ in range(3):
        dist.all_reduce(x)
    if case == "fine":
        time.sleep(world.rank)  # Rank 0 ends first, with nobody waiting for it.
        print(f"rank {world.rank} of {world.size}, local {world.local_rank}, sum {x[0]:g}\n", end="", flush=True)
    elif case == "swapped":
        for name in ["a", "b"][:: 1 if world.rank else -1]:
            with labelled(name):
                dist.all_reduce(x)
        print("went on with a wrong sum", flush=True)
    elif case in ("graph", "definition"):
        (swapped_in_a_graph if case == "graph" else swapped_in_a_definition)(x, world.rank)
        print("went on with a wrong sum", flush=True)
    elif case.startswith(("replayed", "tiers")):
        in_a_step(*case.split("_"), world.rank)
    elif case == "meshes":
        distfuse.device_mesh(**{"tp" if world.rank else "dp": 2})
    elif world.rank == 0:
        time.sleep(120) if case in ("exception", "exit", "kill") else dist.all_reduce(x)
    else:
        fault()
        if case == "exception":
            raise ValueError("a bad batch")
        if case == "exit":
            return 3
        if case == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if case == "different":
            dist.broadcast(x, 0)
        if case == "late":
            time.sleep(120)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
