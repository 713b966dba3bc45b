"""A fusion compiler with Triton kernels for fine-tuning PyTorch models."""

from distfuse.capture.record import FallbackWarning
from distfuse.compile.errors import CompileError
from distfuse.explanation import explain
from distfuse.jitting import jit
from distfuse.mesh.axes import device_mesh
from distfuse.mesh.world import init
from distfuse.sharding import estimate, save, shard

__all__ = ["CompileError", "FallbackWarning", "device_mesh", "estimate", "explain", "init", "jit", "save", "shard"]
