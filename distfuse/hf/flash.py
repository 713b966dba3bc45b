"""Runs a model that asks for flash attention with `sdpa`, for the length of each call.

transformers' code for flash-attn reads the data in every layer, which no graph can hold. With `sdpa` it builds one mask
for all layers, and our attention picks its own kernel. The two tell packed sequences apart by different rules, so a
call's arguments are translated first.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from distfuse.capture.log import CompileLog
from distfuse.hf.kv_cache import is_cache
from distfuse.hf.structure import blocks_of
from distfuse.internals.torch_api import is_in_backward

_SETTING = "_attn_implementation_internal"
_LENGTHS = ("max_length_q", "max_length_k")
_POSITIONS_REACH_THE_MASK = re.compile(
    r'(causal_mask\(|mask_function\(|mask_kwargs = \{)[^)}]*position_ids"?[=:] ?\w*position_ids'
)

_lock = threading.Lock()
_asked_for: dict[int, str] = {}  # By the id of each config that is switched now.
_calls = Counter[int]()


class _Local(threading.local):
    switched: frozenset[int] = frozenset()


_local = _Local()


def _configs(config: Any) -> Iterator[Any]:
    if _SETTING in getattr(config, "__dict__", ()):
        yield config
        for name in config.sub_configs:
            yield from _configs(getattr(config, name, None))


def _asking_for_flash(module: nn.Module) -> list[Any]:
    with _lock:
        return [
            config
            for config in _configs(vars(module).get("config"))
            if id(config) not in _local.switched
            and "flash" in (_asked_for.get(id(config), vars(config)[_SETTING]) or "")
        ]


@contextlib.contextmanager
def _switched(configs: list[Any]) -> Iterator[None]:
    """Threads may share a config, and the last to leave sets it back."""
    before = _local.switched
    with _lock:
        for config in configs:
            _asked_for.setdefault(id(config), vars(config)[_SETTING])
            _calls[id(config)] += 1
            vars(config)[_SETTING] = "sdpa"
    _local.switched = before.union(map(id, configs))
    try:
        yield
    finally:
        _local.switched = before
        with _lock:
            for config in configs:
                _calls[id(config)] -= 1
                if not _calls[id(config)]:
                    vars(config)[_SETTING] = _asked_for.pop(id(config))
                    del _calls[id(config)]


def asks_for_flash(model: nn.Module) -> bool:
    return any(map(_asking_for_flash, model.modules()))


def sdpa_would_differ(model: nn.Module) -> bool:
    """It has neither soft caps nor attention sinks."""
    return any(
        not getattr(type(module), "_supports_sdpa", True) or getattr(config, "attn_logit_softcapping", None)
        for module in model.modules()
        for config in _asking_for_flash(module)
    )


class FlashAsSdpa:
    """For one model and its copies. Once it `is_off`, it stays so: backward must recompute as forward computed."""

    def __init__(self, log: CompileLog) -> None:
        self.log, self.is_off = log, False
        self._replaced: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def call_model(self, model: nn.Module, run: Callable[[Any, Any], Any], args: Any, kwargs: Any) -> Any:
        configs = [] if self.is_off else _asking_for_flash(model)
        if not configs or any(is_cache(x) and "Paged" in type(x).__name__ for x in kwargs.values()):
            return run(args, kwargs)
        names = _parameters(type(model).forward)[: len(args)]
        given = dict(zip(names, args)) | kwargs
        changes = _translate(model, given)
        if changes is None or (id(configs[0]) not in self._replaced and sdpa_would_differ(model)):
            reason = "sdpa cannot stand in for flash attention in this call: pass position_ids that restart with each "
            self.log.give_up("flash attention", reason + "sequence and no cache, or pad the batch")
            self.is_off = True
            return run(args, kwargs)
        self._replaced.update({id(config): config for config in configs})
        args = (*(changes.pop(name, x) for name, x in zip(names, args)), *args[len(names) :])
        # The longest sequence's length changes with each batch, and only flash-attn reads it.
        kwargs = {name: x for name, x in (kwargs | changes).items() if name not in _LENGTHS}
        with _switched(configs):
            return run(args, kwargs)

    def call_block(self, compiled: Callable[..., Any], block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Activation checkpointing runs a block again after the model's call has ended."""
        if self.is_off or not (self._replaced and is_in_backward()):
            return compiled(block, *args, **kwargs)
        with _switched([x for part in block.modules() for x in _asking_for_flash(part) if id(x) in self._replaced]):
            return compiled(block, *args, **kwargs)


@functools.cache
def _parameters(forward: Callable[..., Any]) -> list[str]:
    return [x.name for x in inspect.signature(forward).parameters.values() if x.kind is x.POSITIONAL_OR_KEYWORD][1:]


def _translate(model: nn.Module, given: Mapping[str, Any]) -> dict[str, Any] | None:
    """The arguments to replace so that sdpa sees the sequences that flash would, or None if there are no such."""
    mask, positions = given.get("attention_mask"), given.get("position_ids")
    inputs = next((given[x] for x in ("input_ids", "inputs_embeds") if isinstance(given.get(x), Tensor)), None)
    lengths = all(given.get(name) is not None for name in ("cu_seq_lens_q", "cu_seq_lens_k", *_LENGTHS))
    if inputs is None or inputs.dim() < 2 or (positions is None and not lengths):
        return {}
    if mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2 and mask.all()):
        return {}  # With padding, neither looks for packed sequences.
    if positions is not None and positions.shape[1:] != inputs.shape[1:2]:  # The model makes its own from these.
        return None if lengths else {}
    rows, length = inputs.shape[:2]
    for_sdpa, for_flash = torch.zeros(2, rows, length, dtype=torch.bool, device=inputs.device)  # Where sequences start.
    if positions is not None:
        for_sdpa[:, 1:] = positions.diff() != 1
    if lengths:
        starts = for_flash.new_zeros(rows * length + 1).index_fill_(
            0, given["cu_seq_lens_q"].to(inputs.device).long(), True
        )
        for_flash = starts[:-1].view(rows, length)
    elif rows == 1 and positions is not None:
        for_flash[:] = positions == positions.min()
    packed, agree = torch.stack([for_flash[:, 1:].any(), (for_flash == for_sdpa)[:, 1:].all()]).tolist()
    if not packed:  # A mask keeps sdpa from looking at the positions.
        return {} if agree or mask is not None else {"attention_mask": for_sdpa.new_ones(rows, length)}
    if not agree or any(map(is_cache, given.values())) or not _masks_packed_sequences(model):
        return None
    return {"attention_mask": None, "use_cache": False}  # It looks at them only without either.


_checked: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()


def _masks_packed_sequences(model: nn.Module) -> bool:
    """Most decoders make their masks from the positions. Encoders give those only to flash-attn."""

    def does(module: nn.Module) -> bool:
        try:
            return bool(_POSITIONS_REACH_THE_MASK.search(inspect.getsource(type(module).forward)))
        except (OSError, TypeError):
            return False

    if model not in _checked:
        stacks = (module for module in model.modules() if any(map(blocks_of, module.children())))
        _checked[model] = getattr(model.config, "is_causal", True) and any(map(does, stacks))
    return _checked[model]
