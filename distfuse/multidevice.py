"""Meshes for annotating a `FusionDefinition`, under the names that nvFuser gives them."""

import os

import torch.distributed as dist

from distfuse.mesh.world import init
from distfuse.nvfuser.meshes import DeviceMesh, ParallelType, Sharding

__all__ = ["Communicator", "DeviceMesh", "ParallelType", "Sharding"]


class Communicator:
    """The job that `distfuse.init` joins."""

    @staticmethod
    def instance() -> "Communicator":
        init()
        return Communicator()

    def size(self) -> int:
        return init().size

    def rank(self) -> int:
        return init().rank

    def local_size(self) -> int:
        size = self.size()
        return int(os.environ.get("LOCAL_WORLD_SIZE", size))

    def local_rank(self) -> int:
        return init().local_rank

    def barrier(self) -> None:
        init()
        dist.barrier()
