"""Rewrites that replace many ops by one with a derivative of its own, and so must come before autodiff."""

import copy
from collections.abc import Callable, Sequence

from torch import fx

from distfuse.capture.patterns.attention import fuse_attention
from distfuse.capture.patterns.complex_numbers import make_real
from distfuse.capture.patterns.cross_entropy import fuse_cross_entropy
from distfuse.capture.patterns.experts import fuse_experts
from distfuse.capture.patterns.loss import fuse_head_and_loss
from distfuse.capture.patterns.routers import fuse_router
from distfuse.capture.patterns.written_attention import fuse_written_attention

Rewrite = Callable[[fx.Node, list[str]], None]
REWRITES: list[Rewrite] = [
    fuse_attention,
    fuse_written_attention,
    fuse_head_and_loss,
    fuse_cross_entropy,
    fuse_router,
    fuse_experts,
    make_real,
]


def rewrite_coarsely(
    module: fx.GraphModule, notes: list[str], rewrites: Sequence[Rewrite] = REWRITES
) -> fx.GraphModule:
    """Works on a copy: the captured graph stays fit to run eagerly."""
    graph = copy.deepcopy(module.graph)
    for node in list(graph.nodes):
        for rewrite in rewrites:
            rewrite(node, notes)
    return fx.GraphModule(module, graph)
