"""Hand-written Triton kernels, the prelude of generated ones, and the means to compile and launch both."""
