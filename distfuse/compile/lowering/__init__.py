"""From a functional graph of aten ops to the IR. Importing the modules below fills the table."""

from distfuse.compile.lowering import arithmetic, indexing, movement, reductions  # noqa: F401
