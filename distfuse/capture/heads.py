"""The forward of a model's output layer, and the regions behind the lazy logits that it returns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distfuse.capture.backend import Backend
from distfuse.capture.log import CompileLog
from distfuse.capture.region import Region
from distfuse.internals.distributed_api import managed_by_fsdp
from distfuse.internals.dynamo_api import let_rows_vary
from distfuse.internals.torch_api import autocast_dtype, is_transformed
from distfuse.mesh.calls import filled
from distfuse.mesh.chunks import Product, RowFunction, Step, evaluate
from distfuse.mesh.logits import deferred

_MOST_SMOOTHINGS = 4  # Each is a constant in graphs of its own.
_MOST_PROGRAMS = 64
_APART = "the head and its loss stay apart, and all the logits are held, as "


def _cross_entropy(
    products: Sequence[Product], steps: Sequence[Step], target: Tensor, options: dict[str, Any]
) -> Tensor:
    return F.cross_entropy(evaluate(products, steps), target, **options)


def compile_on_rows(function: RowFunction, name: str, log: CompileLog) -> RowFunction:
    """One graph serves chunks of any size. Their logits are too large to gain from a CUDA graph."""
    region = Region(function, name, log, Backend(log, name))

    def on_rows(logits: list[Tensor], operands: list[Tensor], shared: list[Any]) -> Sequence[Tensor]:
        for x in (*logits, *operands):
            let_rows_vary(x)
        return region(logits, operands, shared)

    return on_rows


class HeadCompiler:
    """Compiles what is done to the rows of a head's logits. A copy of the model shares it; a pickle has none."""

    def __init__(self, log: CompileLog) -> None:
        self.log, self._programs = log, dict[Any, RowFunction]()

    def compiled(self, program: Any) -> RowFunction | None:
        """Takes a `Program`, or anything else that is hashable and has a `function`."""
        if program not in self._programs:
            if len(self._programs) == _MOST_PROGRAMS:
                self.report(f"functions of the logits run through torch's ops, after {_MOST_PROGRAMS} different ones")
                return None
            self._programs[program] = compile_on_rows(program.function(), "a function of the logits", self.log)
        return self._programs[program]

    def report(self, message: str) -> None:
        self.log.declined[message] = None

    def __deepcopy__(self, _memo: dict[int, Any]) -> HeadCompiler:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class _CompiledHead(HeadCompiler):
    """The `Head` of logits that are all on this rank."""

    tp = None

    def __init__(self, project: Callable[[Sequence[Product]], Tensor], loss_name: str, log: CompileLog) -> None:
        super().__init__(log)
        self._project, self._loss = project, Region(_cross_entropy, loss_name, log)
        self._smoothings = set[float]()

    def project(self, products: Sequence[Product]) -> Tensor:
        return self._project(products)

    def score(
        self, products: Sequence[Product], steps: Sequence[Step], target: Tensor, options: dict[str, Any]
    ) -> Tensor:
        """The loss is linear in its smoothing, so after a few values, two passes with constants serve all others."""

        def smoothed(amount: float) -> Tensor:
            return self._loss(products, steps, target, options | {"label_smoothing": amount})

        if not isinstance(options.get("label_smoothing"), float):
            return self._loss(products, steps, target, options)
        smoothing = float(options["label_smoothing"])  # Dynamo takes NumPy's floats for tensors.
        if 0 < smoothing < 1 and smoothing not in self._smoothings:
            if len(self._smoothings) >= _MOST_SMOOTHINGS:
                return (1 - smoothing) * smoothed(0.0) + smoothing * smoothed(1.0)
            self._smoothings.add(smoothing)
        return smoothed(smoothing)


def _must_be_computed() -> bool:
    return torch.is_inference_mode_enabled() or is_transformed()


class LazyHead(_CompiledHead):
    """The forward of a linear output layer."""

    def __init__(self, log: CompileLog) -> None:
        super().__init__(Region(evaluate, "the head", log), "the head and its loss", log)

    def __call__(self, module: nn.Linear, input: Tensor, *, scored: bool = False) -> Tensor:
        weight, bias, device = module.weight, module.bias, input.device.type
        dtype = autocast_dtype(input) or weight.dtype
        if (
            input.dim() < 2
            or input.shape[-1] != weight.shape[1]
            or not (input.dtype == dtype or torch.is_autocast_enabled(device))
        ):
            return F.linear(filled(input), weight, bias)  # Raises torch's own error, if any.
        is_plain = type(weight) in (nn.Parameter, Tensor) and isinstance(weight, nn.Parameter)  # ep stands a tensor in.
        if _must_be_computed() or not is_plain or input.dtype == torch.float64:
            logits = self.project(
                [Product(filled(input), weight, bias, input.dtype if input.dtype == torch.float64 else dtype)]
            )
            if logits.requires_grad and not _must_be_computed():
                self.report(f"{_APART}the head is float64, or its weight is no plain parameter")
            return logits
        if input.shape[-2] == 1 and not torch.is_grad_enabled():  # Generating, so the logits will be read.
            return self.project([Product(filled(input), weight, bias, dtype)])
        product, cp = Product(input, weight, bias, dtype), vars(module).get("cp_group")
        return deferred(self, product, len(weight), managed_by_fsdp(module), scored, cp)


class OpaqueHead(_CompiledHead):
    """The forward of any other output layer. It runs at once, and only what follows it is left to the loss's graph."""

    def __init__(self, compiled: Callable[..., Any], log: CompileLog) -> None:
        super().__init__(evaluate, "the loss", log)
        self._forward = compiled

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self.defer(self._forward(module, *args, **kwargs))

    def defer(self, logits: Any) -> Any:
        if type(logits) is not Tensor or logits.dim() < 2 or not logits.is_floating_point():
            return logits
        if _must_be_computed() or (logits.shape[-2] == 1 and not torch.is_grad_enabled()):
            return filled(logits)
        if logits.requires_grad:
            self.report(f"{_APART}the head is no plain linear layer, nor one with plain LoRA")
        return deferred(self, Product(logits, None, None, logits.dtype), logits.shape[-1], False)
