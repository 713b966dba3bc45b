"""Compiles kernels for sm_90 without a GPU."""

from distfuse.compile.runtime.building import build


def build_for_gpu(compiled):
    """The interpreter accepts code that Triton's compiler refuses."""
    for compilation in compiled._distfuse_log.compilations:
        program = compilation.graphs[0].program
        for plan in filter(None, (program.forward, program.backward)):
            for kernel in plan.kernels.values():
                build(kernel, plan.target)
