"""All of a graph's random ops run on one draw from torch's generator, which costs a launch."""

from collections.abc import Mapping

from distfuse.compile import tensors
from distfuse.compile.ir import Graph, Value, rebuild

# 2**64 over the golden ratio: its multiples differ in both halves of a seed.
STEP = 0x9E3779B97F4A7C15


def share_seeds(graph: Graph) -> Graph:
    draw = tensors.draw_seed().args[0].attrs
    seeds = [value for value in graph.values if value.op == "item" and value.args[0].attrs == draw]
    later = {seed: number for number, seed in enumerate(seeds) if number}

    def replace(value: Value, new: Mapping[Value, Value]) -> Value | None:
        if value not in later:
            return None
        return tensors.apply("xor", new[seeds[0]], (later[value] * STEP) % 2**64 - 2**63)

    return rebuild(graph, replace) if later else graph
