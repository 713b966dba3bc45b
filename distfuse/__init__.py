"""A fusion compiler with Triton kernels for fine-tuning PyTorch models."""

from distfuse import multidevice
from distfuse.capture.record import FallbackWarning
from distfuse.compile.errors import CompileError
from distfuse.definition.descriptors import compute_contiguity, compute_tensor_descriptor
from distfuse.definition.dtensors import execute_with_dtensors
from distfuse.definition.dtypes import DataType
from distfuse.definition.fusion import FusionDefinition
from distfuse.definition.handles import Scalar, Tensor
from distfuse.definition.handles import Tensor as TensorView
from distfuse.definition.meshes import ParallelType
from distfuse.explanation import explain
from distfuse.jitting import jit
from distfuse.mesh.axes import device_mesh
from distfuse.mesh.world import init
from distfuse.profiling.recording import obey_environment as _obey_environment
from distfuse.profiling.recording import profile
from distfuse.sharding import estimate, save, shard

__all__ = ["CompileError", "FallbackWarning", "device_mesh", "estimate", "explain", "init", "jit", "save", "shard"]
__all__ += ["profile"]
# nvFuser's interface.
__all__ += ["DataType", "FusionDefinition", "ParallelType", "Scalar", "Tensor", "TensorView", "multidevice"]
__all__ += ["compute_contiguity", "compute_tensor_descriptor", "execute_with_dtensors"]

_obey_environment()
