"""From a graph to the kernels and calls that compute it, in order."""
