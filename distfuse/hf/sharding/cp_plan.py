"""Context parallelism for a transformers model: its decoder's blocks get this rank's tokens, and attention gets all."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from distfuse.capture.log import LOG
from distfuse.capture.proving import Prover
from distfuse.capture.step import is_tracing_step
from distfuse.compile.passes.tokenwise import NotTokenwise
from distfuse.hf.patches import ATTENTIONS, patch, temporarily
from distfuse.hf.sharding.ep_plan import in_place_of_routing
from distfuse.hf.steps import StepState, inside_steps, outside_steps
from distfuse.hf.structure import blocks_of, heads_of
from distfuse.internals.comptime_api import refuse
from distfuse.mesh import context, layers
from distfuse.mesh.collectives import AxisGroup

_OTHER_AXES = "Use the dp, fsdp and tp axes."
_FROM_INSIDE = ("output_hidden_states", "output_attentions", "output_router_logits")

Stacks = dict[nn.Module, dict[str, nn.Module]]


def _attentions(block: nn.Module) -> list[Any]:
    return [module for module in block.modules() if getattr(module, "is_causal", None) is True]


def resolve(model: nn.Module, callers: Sequence[nn.Module]) -> Stacks:
    """The blocks to split, by the module that calls them. Others, as a vision tower's, run whole. Changes nothing."""
    names, stacks = {module: name for name, module in model.named_modules()}, Stacks()
    for caller in callers:
        for blocks in (list(blocks_of(child).values()) for child in caller.children()):
            if any(map(_attentions, blocks)):
                stacks.setdefault(caller, {}).update({names[block]: block for block in blocks})
    if not stacks:
        raise ValueError(f"cp splits blocks with causal attention, and {type(model).__name__} has none. {_OTHER_AXES}")
    for module in (module for blocks in stacks.values() for block in blocks.values() for module in block.modules()):
        if isinstance(module, nn.Conv1d | nn.RNNBase):
            raise ValueError(f"cp cannot split {names[module]}, a {type(module).__name__} over tokens. {_OTHER_AXES}")
    for caller in stacks:
        implementation = getattr(getattr(caller, "config", None), "_attn_implementation", None)
        if implementation not in ("sdpa", "eager"):
            raise ValueError(
                f"cp needs attn_implementation='sdpa' or 'eager', and the model has {implementation!r}. "
                "Load it with 'sdpa', which runs flash or cuDNN attention where those fit."
            )
    return stacks


def install(model: nn.Module, stacks: Stacks, cp: AxisGroup, sharing: Collection[str], proves: bool) -> None:
    """Call it last: the proof must see a block's parameters as its forward does. `sharing` names the group of tp."""
    _patch_attention()
    for caller, blocks in stacks.items():
        stack = SplitStack(cp, caller, blocks, Prover(sharing) if proves else None)
        caller.register_forward_pre_hook(inside_steps(stack.enter), with_kwargs=True)
        caller.register_forward_hook(outside_steps(stack.leave, stack.leaving), always_call=True)
        for block in blocks.values():
            block.__class__ = _on_own_tokens(type(block))  # type: ignore[arg-type]
            block.register_forward_pre_hook(outside_steps(stack.prove), with_kwargs=True)
            for module in (block, *_attentions(block)):
                vars(module)["cp_stack"] = stack
            for module in (module for module in block.modules() if isinstance(module, nn.Dropout)):
                vars(module)["cp_stack"] = stack
                layers.behave(module, _dropout)
    for layer in (layer for head in heads_of(model) for layer in head.modules()):
        vars(layer)["cp_group"] = cp


def _dropout(module: Any, forward: Callable[..., Tensor], x: Tensor) -> Tensor:
    stack = module.cp_stack
    return context.dropout_of_tokens(module, forward, x, stack.cp) if stack.splits() else forward(module, x)


@functools.cache
def _on_own_tokens(base: Any) -> type:
    """Around `__call__`, so that a checkpoint saves this rank's tokens only, and recomputes no split."""

    def call(block: Any, /, *args: Any, **kwargs: Any) -> Any:
        return block.cp_stack.call_block(block, functools.partial(base.__call__, block), args, kwargs)

    return type(base.__name__, (base,), {"__call__": call})


class _Progress(StepState):
    """Of a call through the blocks."""

    def __init__(self) -> None:
        self.sizes: tuple[int, int] | None = None  # The batch's rows, and their whole length.
        self.hidden: Tensor | None = None  # What the next block must be called on.
        self.parts: tuple[tuple[Tensor, Tensor], ...] = ()  # The blocks' other arguments, each with this rank's part.


class SplitStack:
    """The first block's call takes this rank's tokens, and the last one's joins all ranks' results.

    A whole step traces `call_block`, so both become ops of the plans around its blocks.
    While a step `packs`, the blocks are traced on whole rows, and it is the packed row that is split.
    """

    def __init__(
        self, cp: AxisGroup, caller: nn.Module, blocks: Mapping[str, nn.Module], prover: Prover | None
    ) -> None:
        self.cp, self._caller, self._prover = cp, caller, prover
        self._parameters = tuple(inspect.signature(type(caller).forward).parameters)[1:]
        self._names, self._order = {block: name for name, block in blocks.items()}, list(blocks.values())
        self._proved = set[tuple[nn.Module, bool]]()
        self.is_whole = self.is_proving = self.packs = False
        self._progress = _Progress()

    def splits(self) -> bool:
        return not (self.is_whole or self.packs)

    def enter(self, caller: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """A key-value cache needs all tokens, so with one every rank runs all of them."""
        for name in _FROM_INSIDE:
            if getattr(caller.config, name, False) if kwargs.get(name) is None else kwargs[name]:
                raise ValueError(f"{name} would hold only this rank's tokens under cp. Set it to False. {_OTHER_AXES}")
        given, trains = dict(zip(self._parameters, args)) | kwargs, torch.is_grad_enabled()
        if trains and given.get("past_key_values") is not None:
            raise ValueError(f"cp cannot train on a key-value cache, as prefix tuning does. {_OTHER_AXES}")
        if not trains and (given.get("past_key_values") is not None or given.get("use_cache")):
            if torch.compiler.is_compiling() and is_tracing_step():
                refuse("it fills a key-value cache, for which every rank of cp computes all tokens")
            self.is_whole = True
        return args, kwargs if self.is_whole or "use_cache" not in self._parameters else kwargs | {"use_cache": False}

    def leave(self, caller: Any, _args: Any, output: Any) -> None:
        progress, self.is_whole = self._progress, False
        sizes, is_open = progress.sizes, progress.hidden is not None
        progress.sizes, progress.hidden, progress.parts = None, None, ()
        if is_open and output is not None:
            raise RuntimeError(f"{type(caller).__name__} skips its last block, where cp joins tokens. {_OTHER_AXES}")
        if sizes and output is not None and (log := vars(caller).get(LOG)):
            log.tokens_computed -= sizes[0] * (sizes[1] - context.own_length(sizes[1], self.cp))

    @contextlib.contextmanager
    def leaving(self, _inputs: Any) -> Iterator[None]:
        """Around a step."""
        has_run = None
        try:
            yield
            has_run = True
        finally:
            self.leave(self._caller, (), has_run)

    def call_block(self, block: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self.splits():
            return call(*args, **kwargs)
        progress = self._progress
        if block is self._order[0] and args and progress.hidden is None:
            progress.sizes = args[0].shape[0], args[0].shape[1]
            progress.hidden = context.take_tokens(args[0], 1, self.cp)
        elif not args or args[0] is not progress.hidden:
            raise RuntimeError(
                f"cp needs each block to be called once, on the result of the one before as its first argument, and "
                f"{self._names[block]} is not. {_OTHER_AXES}"
            )
        assert progress.sizes is not None
        sizes = progress.sizes
        own = [self._own(x, *sizes) for x in args[1:]], {name: self._own(x, *sizes) for name, x in kwargs.items()}
        result = call(progress.hidden, *own[0], **own[1])
        hidden = progress.hidden = result if isinstance(result, Tensor) else result[0]
        if block is not self._order[-1]:
            return result
        progress.hidden, progress.parts = None, ()
        hidden = context.join_tokens(hidden, 1, sizes[1], self.cp)
        return hidden if isinstance(result, Tensor) else (hidden, *result[1:])

    def _own(self, x: Any, rows: int, length: int) -> Any:
        """This rank's part of what is given for each token, such as positions. Attention takes its mask whole."""
        if type(x) in (tuple, list):
            return type(x)([self._own(part, rows, length) for part in x])
        if not isinstance(x, Tensor) or (x.dim() == 4 and x.shape[2] == length and x.shape[3] == length):
            return x
        for whole, part in self._progress.parts:
            if whole is x:
                return part
        for dim in range(x.dim()):
            if (x.shape[dim - 1] in (1, rows) if dim else x.dim() == 1) and x.shape[dim] == length:
                part = context.take_tokens(x, dim, self.cp)
                self._progress.parts += ((x, part),)
                return part
        return x

    def prove(self, block: Any, args: Any, kwargs: Any) -> None:
        if self._prover is None or not self.splits() or (block, block.training) in self._proved:
            return
        try:
            with contextlib.ExitStack() as stand_ins:
                stand_ins.enter_context(temporarily(self, is_proving=True))
                for module in block.modules():
                    if "ep_share" in vars(module):
                        stand_ins.enter_context(temporarily(module, forward=in_place_of_routing))
                    if isinstance(module, nn.Dropout):
                        stand_ins.enter_context(temporarily(module, training=False))
                self._prover.prove(block, args[0], args[1:], kwargs)
        except NotTokenwise as reason:
            raise ValueError(f"cp cannot split the tokens of {self._names[block]}: {reason}. {_OTHER_AXES}") from None
        self._proved.add((block, block.training))


@functools.cache
def _patch_attention() -> None:
    def get_interface(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return functools.partial(_attend, original(*args, **kwargs))

    patch(f"{ATTENTIONS}.get_interface", get_interface)


def _attend(function: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    stack = getattr(module, "cp_stack", None)
    if stack is None or not stack.splits():
        return function(module, *args, **kwargs)
    if stack.is_proving:
        return _in_place_of_attention(*args, **kwargs)
    return _across_ranks(function, module, stack.cp, *args, **kwargs)


def _in_place_of_attention(query: Tensor, key: Tensor, value: Tensor, *_args: Any, **_kwargs: Any) -> Any:
    """As attention's result, but made of each token's own values."""
    out = query.sum(3, keepdim=True) + key.sum((1, 3), keepdim=True) + value.sum(1, keepdim=True)
    return out.transpose(1, 2).to(value.dtype).contiguous(), None


def _across_ranks(
    function: Callable[..., Any],
    module: Any,
    cp: AxisGroup,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> Any:
    """Without a mask attention is causal, so no real token sees the fillers at the end."""
    name, mask = type(module).__name__, attention_mask
    if options.get("dropout"):
        raise ValueError(
            f"{name} has dropout, and every rank of cp would draw the same mask for its heads. "
            "Set it to 0, as in from_pretrained(..., attention_dropout=0.0), or use the dp and fsdp axes."
        )
    if mask is None and (options.get("is_causal") is False or module.config._attn_implementation != "sdpa"):
        raise ValueError(f"cp needs attention that is causal or has a mask, and {name} gets neither. {_OTHER_AXES}")
    for option, x in options.items():
        if isinstance(x, Tensor) and x.dim() > 2:
            raise ValueError(f"cp cannot split the {option} of {name}, made of this rank's tokens only. {_OTHER_AXES}")
    heads = context.Heads(cp, int(query.shape[1]), int(key.shape[1]))
    operands = heads.for_all_tokens(query, key, value)
    if mask is not None:
        operands = [x[:, :, : mask.shape[3]] for x in operands]
        mask = mask if mask.shape[1] == 1 else heads.part(mask, 1)
    own = {option: _for_own_heads(x, heads) for option, x in options.items()}
    out = function(_WithOwnHeads(module, heads), *operands, mask, **own)[0]
    return heads.for_own_tokens(out, query.shape[2]), None


def _for_own_heads(x: Any, heads: context.Heads) -> Any:
    is_by_head = isinstance(x, Tensor) and x.is_floating_point() and x.shape == (heads.queries,)
    return heads.part(x, 0) if is_by_head else x


class _WithOwnHeads:
    """A layer of attention as its function reads it: with this rank's heads, and their sinks."""

    def __init__(self, module: nn.Module, heads: context.Heads) -> None:
        self._module, self._heads, self.num_key_value_groups = module, heads, heads.sharing

    def __getattr__(self, name: str) -> Any:
        return _for_own_heads(getattr(self._module, name), self._heads)
