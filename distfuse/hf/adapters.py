"""Makes traceable those of PEFT's adapters that Dynamo cannot follow. Import this only once PEFT is in use.

For stacked expert weights, PEFT registers a parametrization, and so makes a class, in every forward. While Dynamo
traces, the forward here gives the layer the same sum by plain means. `capture/patterns/experts.py` then takes it apart.
"""

import types
from typing import Any

import torch
from peft.tuners.lora import layer as lora
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor, nn

from distfuse.internals.comptime_api import trace_instead

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_dequantize = types.FunctionType(dequantize_module_weight.__code__, dequantize_module_weight.__globals__)


def make_traceable(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is lora.ParamWrapper:
            module.__class__ = ParamWrapper
        if getattr(module, "lora_magnitude_vector", None):
            trace_instead(dequantize_module_weight, _weight_of)


def _weight_of(layer: Any) -> Any:
    """DoRA asks each weight's class for its module's name, to see if it is quantized. Dynamo 2.13 gives up on that."""
    if not hasattr(layer, "W_q") and hasattr(layer.weight, "quant_state"):
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(layer.weight, layer.weight.quant_state)
    plain = not hasattr(layer, "W_q") and type(layer.weight) is nn.Parameter
    return layer.weight if plain else _dequantize(layer)


class ParamWrapper(lora.ParamWrapper):
    """A class and not an instance's own `forward`, which would give each block a graph. PEFT looks for the name."""

    holds_part = False  # Under ep. PEFT would take a part with one expert for a plain matrix.

    def merge(self, *args: Any, **kwargs: Any) -> None:
        if self.holds_part:
            raise RuntimeError(
                "Adapters on experts that ep splits cannot be merged. Save them, and merge in one process."
            )
        super().merge(*args, **kwargs)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        layer, name = self.get_base_layer(), self.parameter_name
        weight = getattr(layer, name)
        plain = weight.dtype in _DTYPES and name in layer._parameters and kwargs.get("adapter_names") is None
        if not ((torch.compiler.is_compiling() or self.holds_part) and plain) or self.disable_adapters or self.merged:
            return super().forward(x, *args, **kwargs)
        kwargs.pop("adapter_names", None)
        adapted = weight
        for adapter in self.active_adapters:
            if adapter in self.lora_A:
                adapted = self._adapt(adapted, adapter)
        layer._parameters[name] = adapted
        try:
            return self.base_layer(x, *args, **kwargs)
        finally:
            layer._parameters[name] = weight

    def _adapt(self, weight: Tensor, adapter: str) -> Tensor:
        if weight.dim() != 3:
            return weight + self.get_delta_weight(adapter)
        left, right, scale = self._factors(adapter, weight.dtype)
        with torch.autocast(weight.device.type, enabled=False):
            return torch.baddbmm(weight, left, right, alpha=scale)

    def _factors(self, adapter: str, dtype: torch.dtype) -> tuple[Tensor, Tensor, float]:
        """Each expert's weight changes by `scale * left @ right`. Older releases have only the product."""
        if hasattr(lora.ParamWrapper, "get_delta_factors"):
            return self.get_delta_factors(adapter)
        down = self.lora_A[adapter].weight.to(dtype).unflatten(0, (self.num_experts, -1))  # type: ignore[operator]
        up = self.lora_B[adapter].weight.to(dtype).unflatten(1, (-1, self.num_experts)).permute(2, 0, 1)  # type: ignore[operator]
        if getattr(self, "_did_swap_in_out_features", False):
            return up, down, self.scaling[adapter]
        return down.mT, up.mT, self.scaling[adapter]
