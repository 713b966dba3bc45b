"""Fits a step into a budget of memory: each block keeps, recomputes or offloads what its backward pass needs."""
