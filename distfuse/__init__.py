"""A fusion compiler with Triton kernels for fine-tuning PyTorch models."""

from distfuse import multidevice
from distfuse.capture.explanation import explain
from distfuse.capture.log import FallbackWarning
from distfuse.compile.errors import CompileError
from distfuse.estimating.estimate import estimate
from distfuse.hf import startup as _startup
from distfuse.hf.ops import register_ops as _register_ops
from distfuse.hf.sharding.checkpoint import save
from distfuse.hf.sharding.shard import shard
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
from distfuse.old_names import keep_old_names as _keep_old_names
from distfuse.profiling.recording import obey_environment as _obey_environment
from distfuse.profiling.recording import profile

__all__ = ["CompileError", "FallbackWarning", "device_mesh", "estimate", "explain", "init", "jit", "save", "shard"]
__all__ += ["profile"]
# nvFuser's interface.
__all__ += ["DataType", "FusionDefinition", "ParallelType", "Scalar", "Tensor", "TensorView", "multidevice"]
__all__ += ["compute_contiguity", "compute_tensor_descriptor", "execute_with_dtensors"]

_keep_old_names()
_register_ops()
_startup.follow_init()
_obey_environment()
