"""Computes what a packed step has skipped, for whoever reads its logits or its key-value cache after all."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from distfuse.capture.calling import refuse_second_derivative
from distfuse.capture.invoking import random_state
from distfuse.capture.packing.layout import Flags
from distfuse.internals.distributed_api import labelled
from distfuse.internals.torch_api import alias, apply_function, copies_of, counted_version

LARGEST_SHARE = 1 / 16  # Of a GPU's memory, for copies of the trained weights.

# From the inputs: the last block's result, and then the postponed results.
Function = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_waiting: weakref.WeakSet[SecondPass] = weakref.WeakSet()


class SecondPass:
    """It lives as long as the outputs that it can complete. `rewind` takes the generators to where the blocks began.

    `hidden` is the first pass's result, which is right where tokens are `live`. If it `has_halves`, it computes in 16
    bits, whatever the dtype of that. `on_need` hears why it has to run. `wholes` are the DTensors of which inputs
    are parts: a write to one of them changes no version of its part.
    """

    def __init__(
        self,
        function: Function,
        inputs: Sequence[Tensor],
        rewind: Callable[[], object],
        hidden: Tensor,
        live: Flags,
        has_halves: bool,
        on_need: Callable[[str], None],
        wholes: Sequence[Tensor],
    ) -> None:
        self._function, self._inputs, self._rewind, self._on_need = function, list(inputs), rewind, on_need
        self._hidden, self.live, self._wholes = alias(hidden), live, wholes
        self._tolerance = 0.1 if has_halves or torch.get_float32_matmul_precision() != "highest" else 0.01
        self._needing = [n for n, x in enumerate(inputs) if x.requires_grad]
        self._state = self._state_now()
        self._results: Sequence[Tensor] | None = None
        if self._needing or wholes:
            _watch_optimizers()
            _waiting.add(self)
        _notice_backward([hidden])

    def attach(self, blanks: Sequence[Tensor]) -> Sequence[Tensor]:
        """Stand-ins for the postponed results, in the memory of these, whose gradients flow through a second pass."""
        _notice_backward(blanks)  # Perhaps only the code after the blocks is trained.
        return apply_function(_Postponed, self, [*map(alias, blanks)], *map(self._inputs.__getitem__, self._needing))

    def results(self, reason: str) -> Sequence[Tensor]:
        if self._results is None:
            self._on_need(reason)
            with torch.inference_mode(False), torch.no_grad():
                hidden, *results = self._run(self._inputs)
                live = torch.from_numpy(self.live).to(hidden.device)
                first, second = self._hidden[live].float(), hidden[live].float()
                # A weight that is written to through `.data` keeps its version. Rounding may reroute a few tokens.
                distance = ((first - second).norm(dim=1) / second.norm(dim=1)).nanmedian()
                if distance > self._tolerance:
                    raise _changed()
            self._results = results
            _waiting.discard(self)
        return self._results

    def gradients(self, tangents: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        inputs = [x.detach().requires_grad_() if n in self._needing else x for n, x in enumerate(self._inputs)]
        with torch.enable_grad():
            pairs = [(x, y) for x, y in zip(self._run(inputs)[1:], tangents) if y is not None and x.requires_grad]
        roots, leaves = [x for x, _ in pairs], [inputs[n] for n in self._needing]
        return (
            torch.autograd.grad(roots, leaves, [y for _, y in pairs], allow_unused=True)
            if roots
            else [None] * len(leaves)
        )

    def keep_weights(self) -> None:
        """The trained ones are about to change."""
        trained = [n for n in self._needing if self._inputs[n].is_leaf or isinstance(self._inputs[n], nn.Parameter)]
        size, device = sum(self._inputs[n].nbytes for n in trained), self._hidden.device
        if self._state != self._state_now():
            return
        if device.type == "cuda" and size > LARGEST_SHARE * torch.cuda.get_device_properties(device).total_memory:
            self.results("its outputs are kept while its weights change, and those are too large to copy")
            return
        for n, copy in zip(trained, copies_of([self._inputs[n] for n in trained])):
            self._inputs[n] = copy
        self._wholes = [x for x in self._wholes if not x.requires_grad]
        self._state = self._state_now()

    def _state_now(self) -> list[int]:
        own = [x for of in (counted_version, Tensor.get_device, Tensor.element_size) for x in map(of, self._inputs)]
        return [*own, *map(counted_version, self._wholes)]

    def _run(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        if self._state != self._state_now():
            raise _changed()
        restore = random_state([self._hidden])
        self._rewind()
        try:
            with labelled("reading the logits or the key-value cache, which every rank of tp must do"):
                return self._function(inputs)
        finally:
            restore()


def _changed() -> RuntimeError:
    return RuntimeError(
        "distfuse skipped this batch's padding, and cannot compute its logits or key-value cache now, as the model's "
        "weights or inputs have changed since. Read them before that, or pass padding='compute' to distfuse.jit."
    )


def _notice_backward(tensors: Sequence[Tensor]) -> None:
    for x in tensors:
        if x.requires_grad:
            x.register_hook(_keep_all_weights)


def _keep_all_weights(*_details: Any) -> None:
    if not torch.compiler.is_compiling():
        for each in list(_waiting):
            _waiting.discard(each)
            each.keep_weights()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_keep_all_weights)


class _Postponed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, second: SecondPass, blanks: list[Tensor], *_inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.second = second
        ctx.set_materialize_grads(False)
        return tuple(blanks)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Any, ...]:
        refuse_second_derivative()
        return None, None, *ctx.second.gradients(tangents)
