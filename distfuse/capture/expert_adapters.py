"""Makes PEFT's adapters on stacked expert weights traceable. Import this only once PEFT is in use.

PEFT registers a parametrization, which makes a new class, in every forward. While Dynamo traces, the forward here
gives the layer the same sum of weight and adapters by plain means. `rewrites/experts.py` then takes that sum apart.
"""

from typing import Any

import torch
from peft.tuners.lora import layer as lora
from torch import Tensor

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class ParamWrapper(lora.ParamWrapper):
    """A class and not an instance's own `forward`, which would give each block a graph. PEFT looks for the name."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        layer, name = self.get_base_layer(), self.parameter_name
        weight = getattr(layer, name)
        plain = weight.dtype in _DTYPES and name in layer._parameters and kwargs.get("adapter_names") is None
        if not (torch.compiler.is_compiling() and plain) or self.disable_adapters or self.merged:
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
