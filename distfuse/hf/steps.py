"""Chooses the tier for each call of a model: the whole step as one graph where that can be, else block by block."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from distfuse.capture.log import CompileLog
from distfuse.capture.packing.packer import Request
from distfuse.capture.packing.peers import ALONE, Peers
from distfuse.capture.step import Bindings, StepRegion, Unpacked, is_tracing_step
from distfuse.capture.step_graph import Declined
from distfuse.hf import masks
from distfuse.hf.blocks import collecting_nothing, is_checkpointing, is_collector
from distfuse.hf.forwards import BlockForward, CompiledForward
from distfuse.hf.kv_cache import fill_when_read
from distfuse.hf.padding import request_for
from distfuse.hf.patches import temporarily
from distfuse.internals.comptime_api import trace_instead
from distfuse.internals.distributed_api import child_slots, labelled, parameter_slots
from distfuse.internals.torch_api import CALL_HOOKS, saved_tensors_are_hooked
from distfuse.mesh.layers import COMPILER

Around = Callable[[Any], contextlib.AbstractContextManager[Any]]  # It gets the step's arguments.
_PLAIN = (Tensor, nn.Parameter, type(None), bool, int, float, str)


class StepState:
    """What the code around the blocks keeps in such an object, no block reads. So a step may change it."""


def _no_block_notices(thing: Any, attributes: Any) -> bool:
    return isinstance(thing, StepState) or is_collector(thing, attributes)


def step_region(forward: Callable[..., Any], name: str, log: CompileLog) -> StepRegion:
    masks.make_traceable()
    return StepRegion(forward, name, log, _no_block_notices)


class StepForward(CompiledForward):
    """The forward of a module that has blocks below it."""

    def __init__(self, module: nn.Module, eager: Callable[..., Any], region: StepRegion) -> None:
        super().__init__(module, eager, region)
        self._bindings, self._below = Bindings(), _Below(module)
        # For each kind of call that was declined: how many more run block by block, and how many did last time.
        self._declined: dict[object, tuple[float, int]] = {}

    def run(self, args: Any, kwargs: Any) -> Any:
        module, things = self.module, (*args, *kwargs.values())
        if kwargs.get("fused_lm_head"):  # trl's forward, whose step is that of the backbone.
            return self.eager(module, *args, **kwargs)
        if foreign := [type(x).__name__ for x in things if type(x) not in _PLAIN]:
            return self._block_by_block(f"it is given a {foreign[0]}", args, kwargs)
        if saved_tensors_are_hooked():  # A checkpoint around it must see the same tensors saved twice.
            return self._block_by_block("it is called under a checkpoint, or with activations offloaded", args, kwargs)
        self._below.refresh()
        if hooked := self._below.hooked():
            return self._block_by_block(hooked, args, kwargs)
        if self._below.wraps_split_head:
            return self._block_by_block("tp splits a head that has adapters, or a trained copy", args, kwargs)
        if self._below.peers and self.compiled.log.memory is not None and self._below.checkpoints():
            reason = "under both a budget and checkpointing, ranks might differ in the collectives that they repeat"
            return self._block_by_block(reason, args, kwargs)
        kind = module.training, torch.is_grad_enabled(), *kwargs, *[x if type(x) is bool else x is None for x in things]
        left, last = self._declined.get(kind, (0, 0))
        if left:
            self._declined[kind] = left - 1, last
            return self.eager(module, *args, **kwargs)
        masks.look_at(module, self.by_name(args, kwargs))
        request = request_for(module, self.compiled.log)
        request.peers, request.postpones = self._below.peers, not self._below.routes
        request.wholes = self._below.wholes()  # Inside the step, local parts stand in for some.
        try:
            with collecting_nothing(), self._below.surroundings((args, kwargs)):
                outputs = self._run_step(request, args, kwargs)
            if request.fill_cache:
                fill_when_read(outputs, request.fill_cache)
            return outputs
        except Declined as declined:
            request.looked = False
            reason, lasting = str(declined), declined.lasting
        result = self._block_by_block(reason, args, kwargs)
        # A block may come to be one graph again, as when its hook is removed. Code that cannot be traced gets only a
        # second try, for a model that sets itself up in its first call.
        self._declined[kind] = (math.inf if lasting and last else last), 2 * last + 1
        return result

    def _run_step(self, request: Request, args: Any, kwargs: Any) -> Any:
        """cp splits either a packed row or each of the batch's rows, and each way has its own trace."""
        run = functools.partial(self.compiled.run, self._bindings, request, self.module)
        if self._below.cp_stacks and request.padded and self.compiled.log.padding != "compute":
            with contextlib.suppress(Unpacked), contextlib.ExitStack() as flags:
                for stack in self._below.cp_stacks:
                    flags.enter_context(temporarily(stack, packs=True))
                return run(*args, **kwargs)
        request.packs = not self._below.cp_stacks
        return run(*args, **kwargs)

    def _block_by_block(self, reason: str, args: Any, kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            self._bindings.drop()
        result = self.eager(self.module, *args, **kwargs)
        note = f"the code of {self.compiled.name}.forward around its parts, which run one by one as {reason}"
        self.compiled.log.outside[note] = None
        return result


class _Below:
    """The modules below a step's root, down to its blocks. A hook on one would not run once the step replays."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._children: list[Any] = []
        self._seen: list[list[Any]] | None = None
        self._modules: list[tuple[str, nn.Module]] = []
        self._hooks: list[tuple[str, dict[int, Any]]] = []
        self.peers, self.cp_stacks, self._split_slots = ALONE, list[Any](), list[dict[str, Any]]()
        self.wraps_split_head = self.routes = False

    def _walk(self, module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
        if not isinstance(vars(module).get("forward"), BlockForward):
            self._children.append(child_slots(module))
            for name, child in module.named_children():
                yield f"{path}{name}", child
                yield from self._walk(child, f"{path}{name}.")

    def refresh(self) -> None:
        if self._seen != [list(children.values()) for children in self._children]:
            self._children = []
            modules = self._modules = list(self._walk(self._root, ""))
            self._hooks = [(path, vars(x)[name]) for path, x in modules for name in CALL_HOOKS]
            inside = [vars(x) for x in self._root.modules()]
            self.cp_stacks = list(dict.fromkeys(x["cp_stack"] for x in inside if "cp_stack" in x))
            tp = next((x["tp_share"].tp for x in inside if "tp_share" in x), None)
            self.routes = any("ep_share" in x for x in inside)
            self._split_slots = [*filter(None, map(parameter_slots, self._root.modules()))] if tp else []
            self.peers = Peers(tp, self.cp_stacks[0].cp if self.cp_stacks else None)
            split = [x for _, x in modules if "tp_share" in vars(x)]
            self.wraps_split_head = any(COMPILER in vars(y) for x in split for y in x.modules() if y is not x)
            self._seen = [list(children.values()) for children in self._children]
        for _, module in self._modules:
            if isinstance(forward := vars(module).get("forward"), CompiledForward):
                forward.follow_its_class()

    def wholes(self) -> list[Tensor]:
        return [x for slots in self._split_slots for x in slots.values() if x is not None]

    def checkpoints(self) -> bool:
        return any(is_checkpointing(module) for _, module in self._modules)

    @contextlib.contextmanager
    def surroundings(self, inputs: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.peers:  # A rank that runs block by block would send its gradients in another order.
                stack.enter_context(
                    labelled("a whole step, which all ranks of cp and tp must run or none, so give all the same hooks")
                )
            for hook in [hook for _, hooks in self._hooks if hooks for hook in hooks.values()]:
                if around := getattr(hook, "__module__", None) == __name__ and hook.around:
                    stack.enter_context(around(inputs))
            yield

    def hooked(self) -> str | None:
        """Names a hook that no step can do without."""
        for path, hooks in self._hooks:
            if hooks and (kept := [hook for hook in hooks.values() if not _admit(hook)]):
                ours = all(_library_of(hook) == "distfuse" for hook in kept)
                return f"distfuse.shard hooks each call of {path}" if ours else f"{path} has a hook"
            # Checkpointing adds one whenever it is switched on, which trl does at every step. Dynamo counts them.
            for key in [key for key, hook in hooks.items() if _requires_grad(hook)][1:] if hooks else ():
                del hooks[key]
        return None


def outside_steps(function: Callable[..., object], around: Around | None = None) -> Callable[..., None]:
    """A hook that a step does without. In its place, the step runs inside `around`."""
    untraced = torch.compiler.disable(function)

    def hook(*args: Any) -> None:
        if not (torch.compiler.is_compiling() and is_tracing_step()):
            untraced(*args)

    hook.around = around  # type: ignore[attr-defined]
    return hook


def as_pre_hook(prepare: Callable[[Any], object]) -> Callable[..., None]:
    """A hook that leaves the call's arguments alone. A step calls it before it starts, with its own."""
    return outside_steps(lambda _, *inputs: prepare(inputs), lambda inputs: contextlib.nullcontext(prepare(inputs)))


def inside_steps(function: Callable[..., Any]) -> Callable[..., Any]:
    """A hook that a step traces."""

    def hook(*args: Any) -> Any:
        return function(*args)

    hook.around = None  # type: ignore[attr-defined]
    return hook


def _admit(hook: Any) -> bool:
    """Whether a step can do without this hook, or Dynamo can trace it."""
    if getattr(hook, "__module__", None) == __name__:
        return True
    if _requires_grad(hook):
        trace_instead(hook, _require_grad)
        return True
    return _library_of(hook) == "transformers" and getattr(hook, "__name__", "") == "output_capturing_hook"


def _library_of(hook: Any) -> str:
    return (getattr(hook, "__module__", None) or "").partition(".")[0]


def _requires_grad(hook: Any) -> bool:
    name = getattr(hook, "__name__", "")
    return _library_of(hook) in ("transformers", "peft") and name.startswith("make_inputs_require_grad")


def _require_grad(_module: nn.Module, _inputs: Any, output: Tensor) -> None:
    """Only a reentrant checkpoint needs this, and a step recomputes by itself."""
    if not is_tracing_step():
        output.requires_grad_(True)
