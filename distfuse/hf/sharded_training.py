"""Makes Trainer and Accelerator take a model that `shard` has laid out. They treat other models as before.

They must not wrap it in DDP or move it; the ranks of cp and tp must get one batch; and checkpoints must hold whole
tensors, so that any mesh, or stock PEFT, can load them.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from distfuse.hf.patches import ACCELERATOR, TRAINER, patch, temporarily
from distfuse.hf.sharding import checkpoint
from distfuse.hf.structure import axes_of, is_split
from distfuse.internals import distributed_api as api
from distfuse.mesh.axes import sharing_a_batch

Method = Callable[..., Any]
_SAVING = "saving a sharded model, which every rank must do"


@functools.cache
def patch_for_sharded_models() -> None:
    for owner, wrappers in ((ACCELERATOR, _ACCELERATOR), (TRAINER, _TRAINER)):
        for name, wrapper in wrappers.items():
            patch(f"{owner}.{name}", wrapper)


def _sharing(accelerator: Any) -> int:
    return vars(accelerator).get("_distfuse_sharing", 1)


def share_batches(accelerator: Any, sharing: int) -> None:
    if sharing == _sharing(accelerator):
        return
    if accelerator._dataloaders or _sharing(accelerator) > 1:
        raise ValueError(
            f"This Accelerator has already split its data for tp * cp = {_sharing(accelerator)}, and the model has "
            f"{sharing}. Prepare the model before the data loaders, or in the same call, and give all models one mesh."
        )
    accelerator._distfuse_sharing = sharing


def _admit(accelerator: Any, model: object) -> None:
    if not (axes := axes_of(model)):
        return
    kind = accelerator.distributed_type.value
    if not kind.startswith("MULTI_") or accelerator.parallelism_config:
        cure = "Call distfuse.init() first." if kind == "NO" else "Keep one of the two: use a MULTI_GPU config."
        own = "parallelism_config" if accelerator.parallelism_config else f"distributed_type {kind}"
        raise ValueError(f"distfuse has sharded this model, but accelerate is set up for {own}. {cure}")
    share_batches(accelerator, sharing_a_batch(axes))


def _prepare(original: Method, accelerator: Any, *objects: Any, **options: Any) -> Any:
    for model in objects:
        _admit(accelerator, model)
    return original(accelerator, *objects, **options)


def _prepare_model(original: Method, accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if not axes_of(model):
        return original(accelerator, model, *args, **kwargs)
    _admit(accelerator, model)
    return original(accelerator, model, device_placement=False, evaluation_mode=True)  # Autocast, and no wrapper.


def _prepare_optimizer(original: Method, accelerator: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    prepared = original(accelerator, optimizer, *args, **kwargs)
    if prepared is not optimizer and _holds_parts(optimizer):
        optimizer.register_load_state_dict_pre_hook(checkpoint.take_optimizer_parts)
    return prepared


def _holds_parts(optimizer: Any) -> bool:
    return any(api.local_tensor(p) is not p for group in optimizer.param_groups for p in group["params"])


def _prepare_data_loader(original: Method, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    if (sharing := _sharing(accelerator)) == 1:
        return original(accelerator, *args, **kwargs)
    if accelerator.dispatch_batches:
        raise ValueError("dispatch_batches=True gives each rank its own batch, but cp and tp share one. Unset it.")
    shares = accelerator.num_processes // sharing
    # For one share accelerate takes the job for one process, and would let each rank shuffle by itself.
    generators = accelerator.rng_types if shares > 1 else [*accelerator.rng_types, "torch"]
    with (
        temporarily(accelerator.state, num_processes=shares, process_index=accelerator.process_index // sharing),
        temporarily(accelerator.dataloader_config, dispatch_batches=False),
        temporarily(accelerator, rng_types=generators),
    ):
        return original(accelerator, *args, **kwargs)


def _gather_for_metrics(original: Method, accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    """The ranks of cp and tp hold the same samples, which count once."""
    if (sharing := _sharing(accelerator)) == 1:
        return original(accelerator, input_data, use_gather_object)
    from accelerate.utils import recursively_apply

    try:
        recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
    except TypeError:
        use_gather_object = True
    if use_gather_object:
        return original(accelerator, [] if accelerator.process_index % sharing else input_data, True)
    gather, shares = accelerator.gather, accelerator.num_processes // sharing

    def once(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (shares, sharing, len(tensor) // (shares * sharing)))[:, 0].flatten(0, 1)

    with temporarily(accelerator, gather=lambda data: recursively_apply(once, gather(data))):
        return original(accelerator, input_data)


def _writes(accelerator: Any) -> bool:
    on_each_node = accelerator.project_configuration.save_on_each_node
    return accelerator.is_local_main_process if on_each_node else accelerator.is_main_process


def _get_state_dict(original: Method, accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_split(model):
        return original(accelerator, model, *args, **kwargs)
    with api.labelled(_SAVING):
        return checkpoint.whole_state(model, keep=_writes(accelerator))


def _with_whole_state(optimizer: Any, keep: bool) -> contextlib.AbstractContextManager[None]:
    with api.labelled(_SAVING):
        state = checkpoint.whole_optimizer_state(optimizer, keep)
    return temporarily(optimizer, state_dict=lambda: state)


def _save_state(original: Method, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    with contextlib.ExitStack() as stack:
        if any(map(is_split, accelerator._models)):
            for optimizer in accelerator._optimizers:
                stack.enter_context(_with_whole_state(optimizer, _writes(accelerator)))
        return original(accelerator, *args, **kwargs)


def _load_state(original: Method, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
    """safetensors finds tied parameters in `state_dict()` by their addresses, and a DTensor has none."""
    with contextlib.ExitStack() as stack:
        for model in filter(is_split, accelerator._models):
            state = model.state_dict(keep_vars=True)
            markers = {id(tensor): torch.zeros(1) for tensor in state.values()}
            ties = {name: markers[id(tensor)] for name, tensor in state.items()}
            stack.enter_context(temporarily(model, state_dict=ties.copy))
        return original(accelerator, *args, **kwargs)


def _trainer_init(original: Method, trainer: Any, *args: Any, **kwargs: Any) -> None:
    original(trainer, *args, **kwargs)
    _admit(trainer.accelerator, trainer.model)  # Trainer prepares its data before its model.


def _move_model(original: Method, trainer: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    if not axes_of(model):
        original(trainer, model, *args, **kwargs)


def _total_batch_size(original: Method, trainer: Any, *args: Any, **kwargs: Any) -> int:
    """`get_tp_size` stays 1, so that each rank counts a batch's tokens and the loss is scaled by all ranks.

    Releases of transformers and trl disagree on which of those two numbers they divide by it.
    """
    return original(trainer, *args, **kwargs) // _sharing(trainer.accelerator)


def _save_model(original: Method, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_split(trainer.model):
        return original(trainer, *args, **kwargs)
    with api.labelled(_SAVING):
        state = checkpoint.whole_state(trainer.model, keep=trainer.args.should_save, only_saved=True)
    with temporarily(trainer, _save=functools.partial(trainer._save, state_dict=state)):
        return original(trainer, *args, **kwargs)


def _save_optimizer(original: Method, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_split(trainer.model):
        return original(trainer, *args, **kwargs)
    with _with_whole_state(trainer.optimizer, trainer.args.should_save):
        return original(trainer, *args, **kwargs)


_ACCELERATOR: dict[str, Method] = {
    "prepare": _prepare,
    "prepare_model": _prepare_model,
    "prepare_optimizer": _prepare_optimizer,
    "prepare_data_loader": _prepare_data_loader,
    "gather_for_metrics": _gather_for_metrics,
    "get_state_dict": _get_state_dict,
    "save_state": _save_state,
    "load_state": _load_state,
}
_TRAINER: dict[str, Method] = {
    "__init__": _trainer_init,
    "_move_model_to_device": _move_model,
    "get_total_train_batch_size": _total_batch_size,
    "save_model": _save_model,
    "_save_optimizer_and_scheduler": _save_optimizer,
}
