"""The forward of a model's output layer, and the regions behind the lazy logits that it returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distfuse.capture.log import CompileLog
from distfuse.capture.logits import deferred
from distfuse.capture.region import Region
from distfuse.internals.distributed_api import managed_by_fsdp
from distfuse.internals.torch_api import is_transformed

_MOST_SMOOTHINGS = 4  # Each is a constant in graphs of its own.
_APART = "the head and its loss stay apart, and all the logits are held, as "


def _project(hidden: Tensor, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if weight is None:
        return hidden.clone(memory_format=torch.contiguous_format)
    return F.linear(hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


def _project_and_score(
    head: tuple[Any, ...], steps: Sequence[tuple[Any, ...]], labels: Tensor, options: dict[str, Any]
) -> Tensor:
    logits = _project(*head)
    for method, *arguments in steps:
        logits = getattr(logits, method)(*arguments)
    return F.cross_entropy(logits, labels, **options)


class _Score:
    """The loss is linear in its smoothing, so after a few values, two passes with constants serve all the others."""

    def __init__(self, name: str, log: CompileLog) -> None:
        self.region, self.smoothings = Region(_project_and_score, name, log), set[float]()

    def __call__(self, head: Any, steps: Any, labels: Tensor, options: dict[str, Any]) -> Tensor:
        def smoothed(amount: float) -> Tensor:
            return self.region(head, steps, labels, options | {"label_smoothing": amount})

        if not isinstance(options.get("label_smoothing"), float):
            return self.region(head, steps, labels, options)
        smoothing = float(options["label_smoothing"])  # Dynamo takes NumPy's floats for tensors.
        if 0 < smoothing < 1 and smoothing not in self.smoothings:
            if len(self.smoothings) >= _MOST_SMOOTHINGS:
                return (1 - smoothing) * smoothed(0.0) + smoothing * smoothed(1.0)
            self.smoothings.add(smoothing)
        return smoothed(smoothing)


def _must_be_computed() -> bool:
    return torch.is_inference_mode_enabled() or is_transformed()


class LazyHead:
    """The forward of a linear output layer."""

    def __init__(self, log: CompileLog) -> None:
        self.log = log
        self.project: Callable[..., Tensor] = Region(_project, "the head", log)
        self.score: Callable[..., Tensor] = _Score("the head and its loss", log)

    def __call__(self, module: nn.Linear, input: Tensor) -> Tensor:
        weight, bias, device = module.weight, module.bias, input.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        if (
            input.dim() < 2
            or input.shape[-1] != weight.shape[1]
            or not (input.dtype == dtype or torch.is_autocast_enabled(device))
        ):
            return F.linear(input, weight, bias)  # Raises torch's own error, if any.
        if _must_be_computed() or type(weight) is not nn.Parameter or input.dtype == torch.float64:
            logits = self.project(input, weight, bias, torch.float64 if input.dtype == torch.float64 else dtype)
            if logits.requires_grad and not _must_be_computed():
                self.log.declined[f"{_APART}the head is float64, or its weight is no plain parameter"] = None
            return logits
        if input.shape[-2] == 1 and not torch.is_grad_enabled():  # Generating, so the logits will be read.
            return self.project(input, weight, bias, dtype)
        return deferred(self, input, weight, bias, dtype, managed_by_fsdp(module))


class OpaqueHead:
    """The forward of any other output layer. It runs at once, and only what follows it is left to the loss's graph."""

    def __init__(self, compiled: Callable[..., Any], log: CompileLog) -> None:
        self.compiled, self.log = compiled, log
        self.project: Callable[..., Tensor] = _project
        self.score: Callable[..., Tensor] = _Score("the loss", log)

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        logits = self.compiled(module, *args, **kwargs)
        if type(logits) is not Tensor or logits.dim() < 2 or not logits.is_floating_point():
            return logits
        if _must_be_computed() or (logits.shape[-2] == 1 and not torch.is_grad_enabled()):
            return logits
        if logits.requires_grad:
            self.log.declined[f"{_APART}the head has an adapter, or is no plain linear layer"] = None
        return deferred(self, logits, None, None, logits.dtype, False)
