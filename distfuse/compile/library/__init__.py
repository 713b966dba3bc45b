"""The ops that a plan runs as library calls between its fusions. Each module holds an op and all its rules."""

from distfuse.compile.library import attention, fp8, grouped, loss, softmax  # noqa: F401  They fill the table.
from distfuse.compile.library.table import LIBRARY

__all__ = ["LIBRARY"]
