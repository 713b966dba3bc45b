"""Gives trl's trainers the compiled head, tells the step which tokens they read, and compiles their other models.

All of it is put in place for one training step or evaluation at a time, so that it does not matter whether the model
was compiled before the trainer was made or after.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from distfuse.capture.heads import HeadCompiler
from distfuse.capture.log import LOG, CompileLog
from distfuse.hf import trl_losses
from distfuse.hf.padding import reading_only
from distfuse.hf.patches import TRAINER, TRL_DISTILLATION, TRL_DIVERGENCE, TRL_SCORES, patch, temporarily
from distfuse.hf.walks import listing_modules
from distfuse.mesh.layers import COMPILER

Compile = Callable[[nn.Module, CompileLog], None]
_STAND_INS: dict[str, Callable[..., Any]] = {TRL_SCORES: trl_losses.token_scores, TRL_DIVERGENCE: trl_losses.divergence}
_HIDDEN_STATES, _IGNORED = "_get_last_hidden_state", -100


@functools.cache
def patch_for_trl(compile_module: Compile) -> None:
    def adopted(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            if _is_of_trl(trainer) and _is_compiled(trainer.model):
                for context in _adopt(trainer, compile_module):
                    stack.enter_context(context)
            return original(trainer, *args, **kwargs)

    patch(f"{TRAINER}.training_step", adopted)
    patch(f"{TRAINER}.evaluation_loop", adopted)


def _is_of_trl(trainer: Any) -> bool:
    return any(base.__module__.partition(".")[0] == "trl" for base in type(trainer).__mro__)


def _is_compiled(model: nn.Module) -> bool:
    """Not so if `jit` has given up on it, as under ZeRO-3, whose weights trl's own loss knows how to gather."""
    return LOG in vars(model) and bool(vars(model)[LOG].forwards)


def _adopt(trainer: Any, compile_module: Compile) -> Iterator[contextlib.AbstractContextManager[Any]]:
    log = vars(trainer.model)[LOG]
    others: list[Any] = [getattr(trainer, name, None) for name in ("ref_model", "teacher_model")]
    others = [x for x in (*others, *getattr(trainer, "teacher_models", {}).values()) if isinstance(x, nn.Module)]
    for other in others:
        if LOG not in vars(other):
            compile_module(other, CompileLog(log.strict, log.padding, precision=log.precision))
    yield listing_modules(trainer.model)
    if "peft" in sys.modules and (asking := sys.modules.get("accelerate.utils.modeling")):
        yield temporarily(asking, is_peft_available=lambda: True)
    models = [_without_adapters(x) for x in (trainer.model, *others) if _is_compiled(x)]
    for model in models:
        if vars(model).get(COMPILER) is None or vars(model)[COMPILER].log is not vars(model)[LOG]:
            vars(model)[COMPILER] = HeadCompiler(vars(model)[LOG])
    if not getattr(models[0], "get_output_embeddings", lambda: None)():
        return
    if type(trainer).compute_loss.__module__ == TRL_DISTILLATION:
        if len(models) > len(others) and _can_stand_in(TRL_DIVERGENCE, log):
            yield _standing_in(TRL_DIVERGENCE, models[0])
            yield temporarily(trainer, **_reading_completions(trainer))
    elif _can_stand_in(TRL_SCORES, log):
        for model in dict.fromkeys(models):
            yield temporarily(model, forward=_scoring(model))


def _without_adapters(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _can_stand_in(target: str, log: CompileLog) -> bool:
    module, _, name = target.partition(":")
    theirs = getattr(getattr(sys.modules.get(module), name, None), "forward", None)
    ours = _parameters(_STAND_INS[target])[2:-1]
    if theirs and _parameters(theirs)[1 : 1 + len(ours)] == ours:
        return True
    version = getattr(sys.modules["trl"], "__version__", "")
    note = f"trl's own loss runs, and padding is computed, as trl {version} has no {name} like that of trl 1.21"
    log.declined[note] = None
    return False


@functools.cache
def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _standing_in(target: str, model: nn.Module) -> contextlib.AbstractContextManager[None]:
    module, _, name = target.partition(":")
    theirs = getattr(sys.modules[module], name)
    ours = functools.partial(_STAND_INS[target], vars(model)[COMPILER], theirs.apply)
    return temporarily(sys.modules[module], **{name: SimpleNamespace(apply=ours, forward=theirs.forward)})


def _scoring(model: Any) -> Callable[..., Any]:
    """Around the forward that trl's `add_fused_lm_head` has given the model."""
    forward = model.forward

    @functools.wraps(forward, updated=())
    def scoring(*args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("fused_lm_head"):
            return forward(*args, **kwargs)
        if (labels := kwargs.get("shift_labels")) is None:
            labels = F.pad(kwargs["labels"][:, 1:], (0, 1), value=_IGNORED)
        with _standing_in(TRL_SCORES, model), reading_only(model.base_model, labels != _IGNORED):
            return forward(*args, **kwargs)

    return scoring


def _reading_completions(trainer: Any) -> dict[str, Callable[..., Any]]:
    """Distillation's loss reads the hidden states that predict a completion's tokens. A subclass's may read more."""
    methods = [getattr(type(trainer), name, None) for name in ("_compute_loss", _HIDDEN_STATES)]
    if any(getattr(method, "__module__", None) != TRL_DISTILLATION for method in methods):
        return {}
    original = getattr(trainer, _HIDDEN_STATES)
    if _parameters(methods[1])[3:5] != ["attention_mask", "logits_to_keep"]:
        return {}

    def hidden_states(
        model: Any, input_ids: Tensor, attention_mask: Tensor, logits_to_keep: int, *more: Any, **named: Any
    ) -> Any:
        length = attention_mask.shape[1]
        read = F.pad(attention_mask[:, length - logits_to_keep :], (length - logits_to_keep - 1, 1))
        with reading_only(_without_adapters(model).base_model, read):
            return original(model, input_ids, attention_mask, logits_to_keep, *more, **named)

    return {_HIDDEN_STATES: hidden_states}
