"""A fusion compiler with Triton kernels for fine-tuning PyTorch models."""

from distfuse.mesh.world import init

__all__ = ["init"]
