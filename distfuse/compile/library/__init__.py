"""The ops that a plan runs as library calls between its fusions. Each module holds an op and all its rules."""

# Importing them fills the table.
from distfuse.compile.library import attention, convolution, delta_rule, fp8, grouped, loss, modified_attention, softmax  # noqa: F401
from distfuse.compile.library.table import LIBRARY

__all__ = ["LIBRARY"]
