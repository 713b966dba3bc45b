"""Makes PEFT's adapters on stacked expert weights traceable.

PEFT registers a parametrization, which makes a new class, in every forward. While Dynamo traces, the forward here
gives the layer the same sum of weight and adapters by plain means. `rewrites/experts.py` then takes that sum apart.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def is_parameter_adapter(module: nn.Module) -> bool:
    return type(module) is getattr(sys.modules.get("peft.tuners.lora.layer"), "ParamWrapper", None)


def adapted_forward(wrapper: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    layer, name = wrapper.get_base_layer(), wrapper.parameter_name
    weight = getattr(layer, name)
    plain = weight.dtype in _DTYPES and name in layer._parameters and kwargs.get("adapter_names") is None
    if not (torch.compiler.is_compiling() and plain) or wrapper.disable_adapters or wrapper.merged:
        return type(wrapper).forward(wrapper, x, *args, **kwargs)
    kwargs.pop("adapter_names", None)
    adapted = weight
    for adapter in wrapper.active_adapters:
        if adapter not in wrapper.lora_A:
            continue
        if weight.dim() == 3:
            left, right, scale = _factors(wrapper, adapter, weight.dtype)
            with torch.autocast(weight.device.type, enabled=False):
                adapted = torch.baddbmm(adapted, left, right, alpha=scale)
        else:
            adapted = adapted + wrapper.get_delta_weight(adapter)
    layer._parameters[name] = adapted
    try:
        return wrapper.base_layer(x, *args, **kwargs)
    finally:
        layer._parameters[name] = weight


def _factors(wrapper: Any, adapter: str, dtype: torch.dtype) -> tuple[Tensor, Tensor, float]:
    """Each expert's weight changes by `scale * left @ right`."""
    if hasattr(wrapper, "get_delta_factors"):
        return wrapper.get_delta_factors(adapter)
    down, up = wrapper.lora_A[adapter].weight.to(dtype), wrapper.lora_B[adapter].weight.to(dtype)
    down, up = down.unflatten(0, (wrapper.num_experts, -1)), up.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    outputs_first = getattr(wrapper, "_did_swap_in_out_features", False)
    return (up, down, wrapper.scaling[adapter]) if outputs_first else (down.mT, up.mT, wrapper.scaling[adapter])
