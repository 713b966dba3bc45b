"""Compiles, and shards if a config asks for it, each model that a script hands to Trainer or Accelerator."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from unittest import mock

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from distfuse.capture.explanation import explain, fp8_report
from distfuse.capture.log import LOG, CompileLog
from distfuse.hf.accelerate_config import Refusal, Settings
from distfuse.hf.patches import ACCELERATOR, PRETRAINED, TRAINER, patch
from distfuse.hf.sharded_training import Method, patch_for_sharded_models, share_batches
from distfuse.hf.sharding.shard import shard as shard_model
from distfuse.hf.structure import axes_of, blocks_of
from distfuse.mesh.axes import device_mesh, sharing_a_batch
from distfuse.mesh.world import init


@dataclass
class Adopted:
    """What was compiled, for the lines that say so. It keeps no model alive: Trainer discards some."""

    speaks: bool
    models: weakref.WeakSet[nn.Module] = field(default_factory=weakref.WeakSet)
    logs: list[tuple[str, SimpleNamespace]] = field(default_factory=list)
    said: set[str] = field(default_factory=set)

    def add(self, model: nn.Module) -> None:
        mesh = "".join(f" {axis}={size}" for axis, size in (axes_of(model) or {}).items())
        log = next(filter(None, (getattr(module, LOG, None) for module in model.modules())), None)
        self.models.add(model)
        if log is not None:
            name = f"{type(model).__name__}{' on' * bool(mesh)}{mesh}"
            self.logs.append((name, SimpleNamespace(**{LOG: log})))

    def report(self) -> None:
        """After the first step, and at the end for the FP8 errors that have grown since."""
        if self.speaks:
            lines = [] if self.said else [self._summary()]
            for line in [*lines, *(line for _, holder in self.logs for line in fp8_report(holder))]:
                if line not in self.said:
                    self.said.add(line)
                    print(f"distfuse: {line}", file=sys.stderr, flush=True)

    def _summary(self) -> str:
        if not self.logs:
            return (
                "warning: nothing was compiled, as the script gave no model to a Trainer or to Accelerator.prepare. "
                "In a loop of your own, call distfuse.jit(model)."
            )
        parts = []
        for name, holder in self.logs:
            if (explained := explain(holder)).graphs:
                regions = ", ".join(dict.fromkeys(graph.region for graph in explained.graphs))
                parts.append(f"{name} ({regions}): {explained!r}")
        if not parts:
            return f"warning: nothing was compiled, as no layer of {self.logs[-1][0]} was captured."
        return f"compiled {'; '.join(parts)}"


def _has_blocks(model: nn.Module) -> bool:
    return any(map(blocks_of, model.modules()))


def _is_compiled(model: nn.Module) -> bool:
    try:
        explain(model)
    except TypeError:
        return False
    return True


def adopt_models(
    settings: Settings, strict: bool, speaks: bool, memory: int | str | None = None, **options: Any
) -> Adopted:
    """Call before the script starts, and after `init` if there are several ranks. The options are `jit`'s."""
    adopted = Adopted(speaks)
    mesh = device_mesh(**settings.mesh) if settings.mesh else None

    def shard(model: Any, optimizers: Iterable[Any]) -> None:
        if mesh is not None and isinstance(model, nn.Module) and model not in adopted.models:
            _shard(model, mesh, settings, [optimizer for optimizer in optimizers if isinstance(optimizer, Optimizer)])

    def compile_once(model: Any) -> None:
        if isinstance(model, nn.Module) and model not in adopted.models:
            from distfuse.hf.regions import compile_module  # It imports Dynamo.

            if not _is_compiled(model):
                compile_module(model, CompileLog(strict, memory=memory if _has_blocks(model) else None, **options))
            adopted.add(model)

    def accelerator_init(original: Method, accelerator: Any, *args: Any, **kwargs: Any) -> None:
        _agree("gradient_accumulation_steps", settings.accumulation, kwargs.get("gradient_accumulation_steps", 1), 1)
        original(accelerator, *args, **kwargs)
        _agree("mixed_precision", settings.precision, accelerator.mixed_precision, None)
        if accelerator.state.dynamo_plugin.backend.value != "NO":
            raise Refusal("The script sets torch_compile or dynamo_backend. distfuse compiles in its place: unset it.")
        if accelerator.distributed_type.value in ("DEEPSPEED", "MEGATRON_LM"):
            raise Refusal(f"The script uses {accelerator.distributed_type.value}, which distfuse cannot. Use FSDP2.")
        share_batches(accelerator, sharing_a_batch(settings.mesh or {}))

    def prepare(original: Method, accelerator: Any, *objects: Any, **options: Any) -> Any:
        if accelerator.distributed_type.value == "FSDP":  # The script's own. jit must see the wrapped model.
            prepared = original(accelerator, *objects, **options)
            for model in objects:
                compile_once(model)
            return prepared
        for model in objects:
            shard(model, [*objects, *accelerator._optimizers])
            compile_once(model)
        return original(accelerator, *objects, **options)

    def prepare_model(original: Method, accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        return prepare(lambda *_: original(accelerator, model, *args, **kwargs), accelerator, model)

    def trainer_init(original: Method, trainer: Any, model: Any = None, *args: Any, **kwargs: Any) -> None:
        # Before Trainer moves the whole model to one GPU.
        shard(model, kwargs.get("optimizers", ()))
        if mesh is not None and model is not None:
            compile_once(model)
        original(trainer, model, *args, **kwargs)
        if trainer.args.n_gpu > 1:
            raise Refusal(
                f"One process sees {trainer.args.n_gpu} GPUs, and Trainer would use DataParallel, which distfuse "
                f"cannot. Start a rank for each with `mpirun -np {trainer.args.n_gpu}`, or set CUDA_VISIBLE_DEVICES."
            )
        if settings.accumulation:
            _agree("gradient_accumulation_steps", settings.accumulation, trainer.args.gradient_accumulation_steps, 1)
            trainer.args.gradient_accumulation_steps = settings.accumulation

    def call_model_init(original: Method, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        model = original(trainer, *args, **kwargs)
        if mesh is not None:
            shard(model, ())
            compile_once(model)
        return model

    if mesh is not None:
        patch_for_sharded_models()  # First, so that those wrappers are the inner ones and meet sharded models.
    patch(f"{ACCELERATOR}.__init__", accelerator_init)
    patch(f"{ACCELERATOR}.prepare", prepare)
    patch(f"{ACCELERATOR}.prepare_model", prepare_model)
    patch(f"{TRAINER}.__init__", trainer_init)
    patch(f"{TRAINER}.call_model_init", call_model_init)
    if settings.load_once and init().size > 1:
        patch(f"{PRETRAINED}.from_pretrained", _load_once)
    register_optimizer_step_post_hook(lambda *_: adopted.report() if adopted.logs and not adopted.said else None)
    return adopted


def _agree(name: str, configured: object, scripted: object, unset: object) -> None:
    if configured is not None and scripted not in (configured, unset):
        raise Refusal(f"The config has {name}: {configured}, but the script asks for {scripted}. Change one of them.")


def _load_once(original: Method, *args: Any, **kwargs: Any) -> Any:
    """With these, transformers reads the weights on each host's first rank only. `shard` sends them to the others."""
    with mock.patch.dict(os.environ, ACCELERATE_USE_FSDP="true", FSDP_CPU_RAM_EFFICIENT_LOADING="true"):
        return original(*args, **kwargs)


def _shard(model: Any, mesh: Any, settings: Settings, optimizers: list[Optimizer]) -> None:
    from torch.distributed.fsdp import FSDPModule

    if axes_of(model) is not None or _is_compiled(model):
        raise Refusal(
            "The script calls distfuse.shard or distfuse.jit itself, and the config asks for FSDP or a "
            "parallelism_config. Remove those calls, or shard in the script and use a MULTI_GPU config."
        )
    if settings.checkpointing:
        if not hasattr(model, "gradient_checkpointing_enable"):
            raise Refusal("fsdp_activation_checkpointing needs a transformers model. Set it to false.")
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    held = [
        (optimizer, group["params"], index, names[id(parameter)])
        for optimizer in optimizers
        for group in optimizer.param_groups
        for index, parameter in enumerate(group["params"])
        if id(parameter) in names
    ]
    if any(optimizer.state for optimizer, *_ in held):
        raise Refusal("The optimizer has state already, which sharding would lose. Load it after prepare().")
    shard_model(model, mesh)
    for _, parameters, index, name in held:  # Sharding makes new parameters.
        parameters[index] = model.get_parameter(name)
    units = [module for module in model.modules() if isinstance(module, FSDPModule)]
    kinds = {kind.__name__ for unit in units for kind in type(unit).__mro__}
    if units and (missing := [name for name in settings.blocks if name not in kinds]):
        raise Refusal(
            f"fsdp_transformer_layer_cls_to_wrap names {', '.join(missing)}, but distfuse shards a model's repeated "
            "blocks, and those are of another class. Remove the setting."
        )
    if not settings.reshard:
        for unit in units:
            unit.set_reshard_after_forward(False, recurse=False)
