"""From a schedule to source text: Triton kernels, and the Python function that launches them."""
