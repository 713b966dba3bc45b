"""`distfuse.shard`."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn

from distfuse.hf.sharded_training import patch_for_sharded_models
from distfuse.hf.sharding.checkpoint import open_weights, save_and_load_whole
from distfuse.hf.structure import is_split

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Model = TypeVar("Model", bound=nn.Module)


def shard(
    model: Model,
    mesh: DeviceMesh,
    plan: Mapping[str, str] | None = None,
    weights: str | os.PathLike[str] | None = None,
    quantization_config: Any = None,
) -> Model:
    """Lays `model` out on `mesh`, in place, and returns it. Adapters come before; `jit` and the optimizer after.

    `plan` maps name patterns to tensor-parallel styles, in place of the model's own plan.
    `weights` is a safetensors file or folder that fills the parameters on the meta device, a block at a time.
    `quantization_config` is a 4-bit `BitsAndBytesConfig` for the frozen linear layers, applied as they are placed.
    The model gains `no_sync()`, as DDP has it.
    """
    from distfuse.hf.sharding.apply import lay_out  # It imports Dynamo.

    lay_out(
        model, mesh, plan, lambda: open_weights(model, weights), inspect_values=True, quantization=quantization_config
    )
    if is_split(model):
        save_and_load_whole(model)
    patch_for_sharded_models()
    return model
