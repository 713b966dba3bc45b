"""Averages a sharded model's gradients over the ranks that hold copies of a parameter."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from distfuse.hf.sharding.parameters import Ranks
from distfuse.internals import distributed_api as api
from distfuse.mesh import axes, replicas
from distfuse.mesh.layers import LOCAL_PARAMETERS


def average_gradients(model: nn.Module, ranks: Ranks, experts: set[nn.Parameter]) -> None:
    """FSDP averages over dp too. The `experts` have no copies along ep."""
    has_fsdp = "fsdp" in ranks.sizes
    copying = ranks.among("ep", "cp") if has_fsdp else ranks.among("dp", "ep", "cp")
    copies: dict[tuple[str, ...], list[nn.Parameter]] = {}
    for parameter in model.parameters():
        copies.setdefault(tuple(x for x in copying if x != "ep" or parameter not in experts), []).append(parameter)
    # A step gives all gradients at its end. A rank of ep that runs block by block must send them as late.
    blocks = [LOCAL_PARAMETERS[x] for x in model.modules() if x in LOCAL_PARAMETERS]
    late = has_fsdp or ("ep" in ranks.sizes and all(local.can_last() for local in blocks))
    averages = [
        _average(model, parameters, axes.joined(ranks.mesh, over), overlaps=not late)
        for over, parameters in copies.items()
        if over
    ]
    vars(model)["no_sync"] = _NoSync(model if has_fsdp else None, averages)


def _average(model: nn.Module, parameters: list[nn.Parameter], group: Any, overlaps: bool) -> replicas.GradientAverage:
    average = replicas.GradientAverage(parameters, group, overlaps)

    def watch_outputs(module: nn.Module, args: Any, output: Any) -> None:
        if outputs := [tensor for tensor in api.tensors_in(output) if tensor.requires_grad]:
            average.prepare()
            for tensor in outputs:
                tensor.register_hook(average.begin)

    model.register_forward_hook(torch.compiler.disable(watch_outputs))
    return average


class _NoSync:
    """`with model.no_sync():` accumulates gradients on each rank. The next backward outside it averages them all."""

    def __init__(self, fsdp_root: Any, averages: list[replicas.GradientAverage]) -> None:
        self.fsdp_root, self.averages, self.enabled = fsdp_root, averages, True

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        before = self.enabled
        self._enable(False)
        try:
            yield
        finally:
            self._enable(before)

    def _enable(self, enabled: bool) -> None:
        self.enabled = enabled
        if self.fsdp_root is not None:
            self.fsdp_root.set_requires_gradient_sync(enabled)
        for average in self.averages:
            average.enabled = enabled
