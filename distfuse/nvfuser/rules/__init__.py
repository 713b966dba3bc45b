"""The rows of `fd.ops`. Importing this fills the table."""

from distfuse.nvfuser.rules import attention, elementwise, indexing, making, movement, products, reductions

__all__ = ["attention", "elementwise", "indexing", "making", "movement", "products", "reductions"]
