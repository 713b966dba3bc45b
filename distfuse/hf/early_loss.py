"""Lets Trainer test a step's loss without waiting for the backward pass.

After backward, Trainer asks whether the loss is NaN or infinite. The GPU answers in turn, so Python would wait for all
of backward, and the GPU then for Python to clip and step. A copy of the loss leaves for the host before backward.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from distfuse.capture.log import LOG
from distfuse.compile.runtime.memory import send_to_host
from distfuse.hf.patches import TRAINER, patch, temporarily
from distfuse.internals.torch_api import tree_map, version_of

_TRAINER_MODULE = "transformers.trainer"


@functools.cache
def patch_training_step() -> None:
    patch(f"{TRAINER}.training_step", _training_step)


class _Sent:
    """A loss, and its copy on the way to the host."""

    def __init__(self, loss: Tensor) -> None:
        self._loss, self._version = loss.detach(), version_of(loss)
        self.wait = send_to_host(self._loss)

    def is_copy_of(self, loss: Tensor) -> bool:
        same = loss.device == self._loss.device and loss.is_set_to(self._loss)
        return same and version_of(self._loss) == self._version


class _Loss(Tensor):
    """Stands for `plain` in everything but Trainer's own two tests, while nothing else has had its hands on it."""

    plain: Tensor
    sent: _Sent | None

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        asks = function in (torch.isnan, torch.isinf) and sys._getframe(1).f_globals.get("__name__") == _TRAINER_MODULE
        if asks and args[0].sent:
            return function(args[0].sent.wait())
        args, kwargs = tree_map(lambda x: x.give_up() if isinstance(x, _Loss) else x, (args, kwargs or {}))
        return function(*args, **kwargs)

    def give_up(self) -> Tensor:
        self.sent = None
        return self.plain


def _training_step(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if LOG not in vars(trainer.model) or not trainer.args.logging_nan_inf_filter:
        return original(trainer, *args, **kwargs)
    sent: list[_Sent] = []
    backward = trainer.accelerator.backward

    def send_then_backward(loss: Tensor, **options: Any) -> Any:
        if type(loss) is Tensor and loss.device.type in ("cuda", "cpu"):
            sent.append(_Sent(loss))
        return backward(loss, **options)

    with temporarily(trainer.accelerator, backward=send_then_backward):
        plain = original(trainer, *args, **kwargs)
    if not (sent and type(plain) is Tensor and sent[-1].is_copy_of(plain)):
        return plain
    loss = plain.as_subclass(_Loss)
    loss.plain, loss.sent = plain, sent[-1]
    return loss
