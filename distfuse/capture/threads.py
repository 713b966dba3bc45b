"""Keeps the backward pass of a replayed step on the thread that starts it.

Autograd gives each GPU a thread. Where Python is the limit, waking that thread and finding its gradients in another
core's cache take a fifth of the step.
"""

from __future__ import annotations

import threading
import weakref

import torch


class _Local(threading.local):
    hold: weakref.ref[_Hold] | None = None


_local = _Local()


class _Hold:
    def __init__(self) -> None:
        self._thread = threading.get_ident()
        torch.autograd.set_multithreading_enabled(False)

    def __del__(self) -> None:
        # The setting is a thread's own, and leaving inference mode would undo this. The next hold then makes up for it.
        if threading.get_ident() == self._thread and not torch.is_inference_mode_enabled():
            torch.autograd.set_multithreading_enabled(True)
            _local.hold = None


def backward_on_this_thread() -> object:
    """Lasts while any result of this function is alive."""
    hold = _local.hold and _local.hold()
    if hold is None and (_local.hold or torch.autograd.is_multithreading_enabled()):
        hold = _Hold()
        _local.hold = weakref.ref(hold)
    return hold
