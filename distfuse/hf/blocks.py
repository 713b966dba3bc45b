"""What transformers does around and inside a block that Dynamo cannot capture: checkpointing and collecting outputs."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from distfuse.capture.patterns.matching import is_float_cast, name_of
from distfuse.hf.patches import Imported
from distfuse.internals.comptime_api import is_traced_and

CHECKPOINT = "_gradient_checkpointing_func"


def checkpoints_itself(forward: Callable[..., Any]) -> bool:
    return CHECKPOINT in getattr(getattr(forward, "__code__", None), "co_names", ())


def is_checkpointing(block: Any) -> bool:
    return getattr(block, "gradient_checkpointing", False) and block.training and torch.is_grad_enabled()


class InsideCheckpoint:
    """For a block whose own `eager` forward starts the checkpoint: that runs eagerly, and what it wraps compiled."""

    def __init__(self, compiled: Callable[..., Any], eager: Callable[..., Any]) -> None:
        self.compiled, self.eager = compiled, eager

    def __call__(self, block: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_checkpointing(block):
            return self.compiled(block, *args, **kwargs)
        checkpoint = getattr(block, CHECKPOINT)

        def checkpoint_compiled(function: Any, *inputs: Any) -> Any:
            def without_checkpoint(*inputs: Any) -> Any:
                before, block.gradient_checkpointing = block.gradient_checkpointing, False
                try:
                    return self.compiled(block, *inputs, **function.keywords)
                finally:
                    block.gradient_checkpointing = before

            return checkpoint(without_checkpoint, *inputs)

        vars(block)[CHECKPOINT] = checkpoint_compiled
        try:
            return self.eager(block, *args, **kwargs)
        finally:
            vars(block)[CHECKPOINT] = checkpoint


def without_unasked_weights(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Older blocks, such as BLOOM's, return their attention's weights even when told not to, which would store them."""
    names = getattr(getattr(inspect.unwrap(forward), "__code__", None), "co_varnames", ())
    if "output_attentions" not in names or not any(name.endswith("_weights") for name in names):
        return forward

    def call(block: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = forward(block, *args, **kwargs)
        unasked = kwargs.get("output_attentions") is False and type(result) is tuple and len(result) == 2
        if unasked and isinstance(result[1], torch.Tensor) and is_traced_and(_is_a_softmax, result[1]):
            return result[0], None
        return result

    return call


def _is_a_softmax(node: fx.Node) -> bool:
    while is_float_cast(node) or name_of(node) in ("dropout", "view"):
        node = node.all_input_nodes[0]
    return name_of(node) == "softmax"


_local = threading.local()
_CAPTURING = Imported("transformers.utils.output_capturing")


def _collector() -> Any:
    return None if _CAPTURING.module is None else _CAPTURING.module._active_collector


def is_collector(thing: Any, _attributes: Any) -> bool:
    """A traced model sets it, and sets it back."""
    return thing is not None and thing is _collector()


def collects_from_inside() -> bool:
    """While a step is traced: whether more than the hidden states between the blocks is asked for."""
    collector = _collector()
    return collector is not None and any(["hidden_states" not in name for name in collector.global_var or ()])


@contextlib.contextmanager
def collecting_nothing() -> Iterator[None]:
    """For the blocks of a step, whose own graph collects what lies between them."""
    token = (collector := _collector()) and collector.context_var.set({})
    try:
        yield
    finally:
        if token:
            collector.context_var.reset(token)


@functools.cache
def _make_traceable(collector: Any) -> None:
    """transformers' own way to let Dynamo read the lists is a global, which other threads' models would write to."""
    usual = collector.get

    def get() -> Any:
        # A model inside the block sets that global itself.
        traced = torch.compiler.is_dynamo_compiling() and not collector.compiling
        lists = getattr(_local, "lists", None) if traced else None
        return usual() if lists is None else lists

    collector.get = get


class Collecting:
    """Lets the hooks behind `output_attentions` and `output_router_logits` run inside the block's graph.

    They look for their lists in a context variable, which Dynamo cannot read. Each block gets empty lists, since Dynamo
    guards on their lengths.
    """

    def __init__(self, compiled: Callable[..., Any], hooked: bool) -> None:
        self.compiled, self.hooked = compiled, hooked
        self.wanted: list[str] = []

    def __call__(self, block: Any, /, *args: Any, **kwargs: Any) -> Any:
        collector = _collector()
        collected = collector.get() if collector else None
        self.hooked = self.hooked or bool(collected)  # They are installed at the first request, and then stay.
        if not self.hooked or collector is None:
            return self.compiled(block, *args, **kwargs)
        # A checkpoint's second run comes after the collecting has ended, and must get the first one's graph.
        names = self.wanted if collected is None else collected
        wanted = self.wanted = [name for name in names if "hidden_states" not in name]
        own: dict[str, list[Any]] = {name: [] for name in wanted}
        _make_traceable(collector)
        before, _local.lists = getattr(_local, "lists", None), (collected or {}) | own
        token = collector.context_var.set(_local.lists)  # For any part of the block that runs eagerly.
        try:
            result = self.compiled(block, *args, **kwargs)
        finally:
            collector.context_var.reset(token)
            _local.lists = before
        for name, outputs in own.items() if collected else ():
            collected[name] += outputs  # type: ignore[index]
        return result
