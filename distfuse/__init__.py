"""A fusion compiler with Triton kernels for fine-tuning PyTorch models."""

from distfuse import multidevice
from distfuse.capture.log import FallbackWarning
from distfuse.compile.errors import CompileError
from distfuse.explanation import explain
from distfuse.hf.sharding import estimate, save, shard
from distfuse.jitting import jit
from distfuse.mesh.axes import device_mesh
from distfuse.mesh.world import init
from distfuse.nvfuser.descriptors import compute_contiguity, compute_tensor_descriptor
from distfuse.nvfuser.dtensors import execute_with_dtensors
from distfuse.nvfuser.dtypes import DataType
from distfuse.nvfuser.fusion import FusionDefinition
from distfuse.nvfuser.handles import Scalar, Tensor
from distfuse.nvfuser.handles import Tensor as TensorView
from distfuse.nvfuser.meshes import ParallelType
from distfuse.profiling.recording import obey_environment as _obey_environment
from distfuse.profiling.recording import profile

__all__ = ["CompileError", "FallbackWarning", "device_mesh", "estimate", "explain", "init", "jit", "save", "shard"]
__all__ += ["profile"]
# nvFuser's interface.
__all__ += ["DataType", "FusionDefinition", "ParallelType", "Scalar", "Tensor", "TensorView", "multidevice"]
__all__ += ["compute_contiguity", "compute_tensor_descriptor", "execute_with_dtensors"]

_obey_environment()
