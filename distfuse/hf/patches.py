"""Everything of another library that distfuse wraps or replaces, with the reason, and the means to do so."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import operator
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

ACCELERATOR, TRAINER = "accelerate.accelerator:Accelerator", "transformers.trainer:Trainer"
PRETRAINED = "transformers.modeling_utils:PreTrainedModel"
ATTENTIONS = "transformers.modeling_utils:AttentionInterface"
TRL_DISTILLATION = "trl.trainer.distillation_trainer"
TRL_SCORES, TRL_DIVERGENCE = (
    "trl.trainer.utils:_ChunkedLogProbFunction",
    f"{TRL_DISTILLATION}:ChunkedDivergenceFunction",
)

PATCHES = {
    # Under `jit`.
    f"{TRAINER}.training_step": "Its test for a NaN loss would wait for the whole backward pass. And for trl, below.",
    f"{PRETRAINED}.num_parameters": "On the instance. Trainer walks all modules for it at every step.",
    "peft.peft_model:PeftModel.disable_adapter": "On the instance. It describes all layers, to see if they are on.",
    "transformers.utils.output_capturing:_active_collector.get": "Dynamo cannot read its context variable.",
    "peft.tuners.lora.layer:ParamWrapper.forward": "In a subclass. It makes a class at every call.",
    "peft.utils.integrations:dequantize_module_weight": "While Dynamo traces, which gives up on its test of a class.",
    "bitsandbytes.nn.modules:Linear4bit.forward": "While traced. It casts its bias in place, and hides from autocast.",
    "transformers.masking_utils:find_packed_sequence_indices": "While a step is traced, it would build a mask in vain.",
    "transformers.masking_utils:_ignore_causal_mask_sdpa": "So would this.",
    "transformers.masking_utils:_ignore_bidirectional_mask_sdpa": "And this.",
    "transformers.models.qwen3_5.modeling_qwen3_5:causal_conv1d_fn": "In any model's file, while traced: a library op.",
    "transformers.models.qwen3_5.modeling_qwen3_5:torch_chunk_gated_delta_rule": "So is this.",
    "transformers.models.mamba.modeling_mamba:mamba_selective_scan": "Like any loop over a size, it stays one call.",
    "transformers.models.recurrent_gemma.modeling_recurrent_gemma:RecurrentGemmaRglru._rnn_scan": "So does a method.",
    "transformers.models.minimax.modeling_minimax:MiniMaxLightningAttention.forward": "Or the loop's lines in one.",
    "transformers.models.qwen3_vl.modeling_qwen3_vl:Qwen3VLVisionAttention.forward": "And its like: no loop on images.",
    f"{PRETRAINED}.enable_input_require_grads": "Dynamo cannot trace its hook, and counts copies: one is kept.",
    "transformers.configuration_utils:PreTrainedConfig": "On the instance, during a call: sdpa stands in for flash.",
    "accelerate.hooks:AlignDevicesHook": "On the instance. It runs around a compiled forward, and not inside it.",
    "torch.nn:Module._replicate_for_data_parallel": "On the instance. Replicas would share one compiled forward.",
    # During a step or an evaluation of one of trl's trainers, if its model is compiled.
    f"{TRAINER}.evaluation_loop": "With `training_step`, it compiles reference models and puts these in place.",
    "accelerate.utils.modeling:is_peft_available": "It parses the package's metadata at every call.",
    "torch.nn:Module.modules": "On the instance, and for `disable_adapter` too. It gives a remembered list.",
    TRL_SCORES: "The compiled head stands in for it.",
    TRL_DIVERGENCE: "And for this.",
    "trl.trainer.utils:add_fused_lm_head": "The forward that it sets, on the instance. Its labels say what is read.",
    f"{TRL_DISTILLATION}:DistillationTrainer._get_last_hidden_state": "On the instance. Only completions are read.",
    # After `init`, where a local rank is not its GPU's index. Then `prepare_model` also gives DDP that index.
    "accelerate.state:PartialState.wait_for_everyone": "Its barrier would ask for a GPU that is not there.",
    "accelerate.state:set_numa_affinity": "So would its choice of cores.",
    # Under `shard`.
    f"{ACCELERATOR}.prepare": "Data loaders must know of cp and tp before they are split.",
    f"{ACCELERATOR}.prepare_model": "A sharded model is neither moved nor wrapped in DDP.",
    f"{ACCELERATOR}.prepare_optimizer": "Each rank loads its part of a whole optimizer state.",
    f"{ACCELERATOR}.prepare_data_loader": "The ranks of cp and tp get one batch.",
    f"{ACCELERATOR}.gather_for_metrics": "The samples that those ranks share count once.",
    f"{ACCELERATOR}.get_state_dict": "Checkpoints hold whole tensors.",
    f"{ACCELERATOR}.save_state": "So do optimizers' states.",
    f"{ACCELERATOR}.load_state": "It finds tied parameters by their addresses, and a DTensor has none.",
    f"{TRAINER}.__init__": "It prepares its data before its model. Under `distfuse run`, it must get a sharded one.",
    f"{TRAINER}._move_model_to_device": "A sharded model stays where it is.",
    f"{TRAINER}.get_total_train_batch_size": "The ranks of cp and tp get one batch.",
    f"{TRAINER}.save_model": "Checkpoints hold whole tensors.",
    f"{TRAINER}._save_optimizer_and_scheduler": "So do optimizers' states.",
    f"{PRETRAINED}.save_pretrained": "On the instance, and on PEFT's. It writes whole tensors.",
    "peft.peft_model:PeftModel.add_adapter": "On the instance. It warns that the model will not run.",
    f"{ATTENTIONS}.get_interface": "Under cp, the function that it gives exchanges heads for tokens.",
    "torch.amp:GradScaler.unscale_": "In DTensor's rule for its op. All ranks of tp must skip a step, or none.",
    "torch.optim:Adam.step": "In DTensor's rule for the fused op, which is slow to find that it needs no collective.",
    # Under `distfuse run`, which also compiles the models that `prepare` and `prepare_model` get.
    f"{ACCELERATOR}.__init__": "The script's settings must agree with the config's.",
    f"{TRAINER}.call_model_init": "A model that Trainer makes itself is sharded and compiled too.",
    f"{PRETRAINED}.from_pretrained": "With `fsdp_cpu_ram_efficient_loading`, one rank of each host reads the weights.",
    "torch.distributed:init_process_group": "The ranks have joined already.",
}


def patch(target: str, wrapper: Callable[..., Any]) -> None:
    """Once its module is imported, `target(...)` is `wrapper(original, ...)`."""
    assert target in PATCHES, f"{target} needs a row in PATCHES"
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    when_imported(module, lambda found: _wrap(operator.attrgetter(owner)(found) if owner else found, name, wrapper))


def trace_instead(target: str, wrapper: Callable[..., Any]) -> None:
    """Where Dynamo meets `target(...)`, it traces `wrapper(original, ...)`. Releases without that function are fine."""
    assert target in PATCHES, f"{target} needs a row in PATCHES"
    from distfuse.internals import comptime_api  # It imports Dynamo.

    def install(module: ModuleType) -> None:
        if function := getattr(module, target.partition(":")[2], None):
            original = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
            comptime_api.trace_instead(function, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    when_imported(target.partition(":")[0], install)


def while_traced(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """For a function or a method. Only where distfuse traces a call of it, that is one of `replacement`."""
    from distfuse.internals.comptime_api import is_traced_by_distfuse

    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return (replacement if is_traced_by_distfuse() else original)(*args, **kwargs)

    setattr(owner, name, wrapped)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    if not hasattr(owner, name):
        raise RuntimeError(
            f"distfuse builds on {owner.__name__}.{name}, which this release of {owner.__module__.split('.')[0]} "
            "lacks. It is tested with transformers 5.17 and 5.27, and accelerate 1.15 and 1.16: install one of those."
        )
    bound = isinstance(vars(owner).get(name), classmethod)
    original = getattr(owner, name).__func__ if bound else getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, classmethod(wrapped) if bound else wrapped)


@contextlib.contextmanager
def temporarily(target: Any, **attributes: Any) -> Iterator[None]:
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def when_imported(name: str, action: Callable[[Any], None]) -> None:
    """A script may set variables, such as HF_HOME, that count only before its own imports."""
    if name in sys.modules:
        action(sys.modules[name])
        return
    _WATCHER.actions.setdefault(name, []).append(action)
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)


class Imported:
    """Its `module` is None until the user has imported that. With `sys.modules`, any import would fail a guard."""

    def __init__(self, name: str) -> None:
        self.module: Any = None
        when_imported(name, functools.partial(setattr, self, "module"))


class _Watcher:
    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[Any], None]]] = {}
        self.searching = ""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.actions or name == self.searching:
            return None
        with temporarily(self, searching=name):
            spec = importlib.util.find_spec(name)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then_act(module: ModuleType) -> None:
            execute(module)
            for action in self.actions[name] if module.__name__ == name else ():  # A loader may serve others too.
                action(module)

        spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec


_WATCHER = _Watcher()
