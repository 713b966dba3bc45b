"""Keeps the backward pass of a replayed step on the thread that starts it.

Autograd gives each GPU a thread. Where Python is the limit, waking that thread and finding its gradients in another
core's cache take a fifth of the step.
"""

from __future__ import annotations

import threading
import weakref

import torch


class _Hold:
    def __init__(self) -> None:
        self._thread = threading.get_ident()
        torch.autograd.set_multithreading_enabled(False)

    def __del__(self) -> None:
        if threading.get_ident() == self._thread:  # The setting is a thread's own.
            torch.autograd.set_multithreading_enabled(True)


class _Local(threading.local):
    hold: weakref.ref[_Hold] | None = None


_local = _Local()


def backward_on_this_thread() -> object:
    """Lasts while any result of this function is alive."""
    hold = _local.hold and _local.hold()
    if hold is None and torch.autograd.is_multithreading_enabled():
        hold = _Hold()
        _local.hold = weakref.ref(hold)
    return hold
