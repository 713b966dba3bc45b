"""A fusion compiler with Triton kernels for fine-tuning PyTorch models."""

from distfuse.mesh.axes import device_mesh
from distfuse.mesh.world import init
from distfuse.sharding import estimate, save, shard

__all__ = ["device_mesh", "estimate", "init", "save", "shard"]
