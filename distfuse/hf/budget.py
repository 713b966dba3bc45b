"""Runs a model's forward within its memory budget, and works out what the step takes beside its blocks."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from distfuse.capture.budget.planner import Planner, Surroundings, current_planner
from distfuse.capture.budget.sizes import AUTO
from distfuse.capture.log import CompileLog
from distfuse.compile.library.loss import CHUNK_BYTES
from distfuse.compile.runtime.memory import gaps_at_the_limit, limit_memory
from distfuse.hf.forwards import BlockForward, CompiledForward
from distfuse.hf.patches import temporarily
from distfuse.hf.structure import heads_of
from distfuse.hf.walks import Remembering
from distfuse.internals.distributed_api import local_tensor, managed_by_fsdp
from distfuse.internals.torch_api import without_subclass_functions

HOST_SHARE = 0.8  # Of the host's memory, for all ranks on it together.
# After the blocks: the norm's result, the scored rows of that, and the gradients of each on their way back.
_HIDDEN_STATES_AT_THE_HEAD = 6
WORKSPACES = {"cuda": 64 * 2**20}  # Of cuBLAS, for forward's thread and for backward's. The first step allocates them.
GATHERED_BLOCKS = 3  # Under FSDP: the running one, the next, and the gradients of the last.


def call_within_budget(
    log: CompileLog, forward: CompiledForward, run: Callable[[Any, Any], Any], args: Any, kwargs: Any
) -> Any:
    if log.memory is None or current_planner():
        return run(args, kwargs)
    device = next(forward.module.parameters()).device
    if log.memory == AUTO:
        log.memory = _available(device)
    assert isinstance(log.memory, int)
    limit_memory(device, log.memory)
    _stepped()
    inventory = vars(forward).get("inventory") or vars(forward).setdefault("inventory", _Inventory(forward.module))
    planner = Planner(log.memory, inventory.blocks, inventory.surroundings)
    with contextlib.ExitStack() as stack:
        for block in (x for x in inventory.blocks if getattr(x, "gradient_checkpointing", False)):
            stack.enter_context(temporarily(block, gradient_checkpointing=False))
        if torch.is_grad_enabled():
            stack.enter_context(planner.planning())
        outputs = run(args, kwargs)
    log.memory_plan = planner.describe() or log.memory_plan
    return outputs


def _available(device: torch.device) -> int:
    if device.type != "cuda":
        return _host_memory()
    # Kernels that are yet to be loaded take memory too, which torch does not count.
    return int(0.98 * (torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)))


def _host_memory() -> int:
    ranks = os.environ.get("LOCAL_WORLD_SIZE") or 1
    return int(HOST_SHARE * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / int(ranks))


@functools.cache
def _stepped() -> weakref.WeakSet[Optimizer]:
    """The optimizers that have made their state since the first call."""
    found = weakref.WeakSet[Optimizer]()
    register_optimizer_step_post_hook(lambda x, *_: None if torch.compiler.is_compiling() else found.add(x))
    return found


def _bytes(tensors: Iterable[Any]) -> int:
    return sum(local_tensor(x).nbytes for x in tensors if isinstance(x, Tensor))


class _Inventory:
    """A model's parts and sizes. The GPU waits while they are counted, so that is done again only after a change."""

    def __init__(self, model: nn.Module) -> None:
        self.blocks = [x for x in model.modules() if isinstance(vars(x).get("forward"), BlockForward)]
        self._model, self._parameters = model, Remembering(model, "parameters")
        self._counted: object = None

    def surroundings(self, hidden: Tensor) -> Surroundings:
        parameters, optimizers = list(self._parameters()), list(_stepped())
        with without_subclass_functions():
            trained = [x for x in parameters if x.requires_grad]
            state = [x.nbytes for x in parameters], sum(x.nbytes for x in trained), [len(x.state) for x in optimizers]
        if state != self._counted:
            self._counted = state
            self._count(self._model, parameters, trained, optimizers)
        allocated = torch.cuda.memory_allocated(hidden.device) if hidden.is_cuda else 0
        gradients = _bytes(x.grad for x in trained if x.is_leaf and x.grad is not None)  # tp stands views in.
        lasting = self._lasting | {"other tensors": max(allocated - self._held - gradients, hidden.nbytes)}
        if hidden.is_leaf and hidden.requires_grad:  # After `enable_input_require_grads`, autograd holds it to the end.
            lasting["other tensors"] += hidden.nbytes
        lasting["workspaces"] = 0 if optimizers else WORKSPACES.get(hidden.device.type, 0)
        lasting["gaps between tensors"] = gaps_at_the_limit(hidden.device)
        heads: list[Any] = [x.weight for x in self._heads]
        cp = getattr(self.blocks[0], "cp_stack", None) if self.blocks else None  # It joins the tokens before the head.
        joined = torch.empty(cp.cp.size, *hidden.shape, dtype=hidden.dtype, device="meta") if cp else hidden
        return Surroundings(lasting, max(at_the_head(heads, joined), lasting["gradients"]), _host_memory())

    def _count(
        self, model: nn.Module, parameters: Sequence[Tensor], trained: Sequence[Tensor], optimizers: list[Optimizer]
    ) -> None:
        seen = {id(x) for optimizer in optimizers for group in optimizer.param_groups for x in group["params"]}
        states = (x for each in optimizers for p in trained for x in each.state.get(p, {}).values())
        weights, state = _bytes([*parameters, *model.buffers()]), _bytes(states)
        self._held, self._lasting = weights + state, {"weights": weights, "gradients": _bytes(trained)}
        self._lasting["the optimizer"] = state + 2 * _bytes(x for x in trained if id(x) not in seen)
        if self.blocks and managed_by_fsdp(self.blocks[0]):
            largest = max(sum(p.nbytes for p in x.parameters()) for x in self.blocks)
            self._lasting["gathered weights"] = GATHERED_BLOCKS * largest
        self._heads = [x for x in heads_of(model) if isinstance(getattr(x, "weight", None), Tensor)]


def at_the_head(heads: Sequence[Tensor], hidden: Tensor) -> int:
    """The bytes that a step takes after its last block, given its output layers' weights."""
    logits = sum(
        min(CHUNK_BYTES * (1 + x.requires_grad), 2 * hidden.nbytes // hidden.shape[-1] * len(x)) for x in heads
    )
    # A head that trains is copied, and its gradient is summed in fp32.
    of_heads = logits + sum(x.numel() * (4 + x.itemsize) for x in heads if x.requires_grad)
    return of_heads + _HIDDEN_STATES_AT_THE_HEAD * hidden.nbytes
