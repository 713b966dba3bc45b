"""Under the name that nvFuser's scripts import it by."""

from distfuse.nvfuser.dtypes import torch_dtype_to_nvfuser_dtype

__all__ = ["torch_dtype_to_nvfuser_dtype"]
