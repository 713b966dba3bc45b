"""A fusion compiler with Triton kernels for fine-tuning PyTorch models."""
