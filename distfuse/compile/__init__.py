"""From a graph to a plan that runs: IR, rewrites, scheduling, code generation, cache and runtime."""
