"""Tensor-parallel plans: from name patterns to each layer's behaviour and each parameter's layout."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from distfuse.hf.sharding.four_bits import is_quantized
from distfuse.mesh import layers
from distfuse.mesh.axes import divisors
from distfuse.mesh.collectives import AxisGroup
from distfuse.mesh.placement import Layout, Slot

WHOLE, PARTIAL = Layout(), Layout(partial_gradient=True)
SUMMED = Layout(partial_gradient=True, summed=True)
# A parameter's role in its layer -> its layout. Roles are PEFT's names; axes are those of nn.Linear.
_BY_OUTPUT = {
    "weight": Layout(0),
    "bias": Layout(0),
    "lora_A.weight": PARTIAL,
    "lora_B.weight": Layout(0),
    "lora_B.bias": Layout(0),
}
_WITH_DORA = _BY_OUTPUT | {"lora_magnitude_vector.weight": Layout(0)}
_BY_INPUT = {
    "weight": Layout(1),
    "bias": SUMMED,
    "lora_A.weight": Layout(1),
    "lora_B.weight": PARTIAL,
    "lora_B.bias": SUMMED,
}
_BY_TOKEN = {"weight": Layout(0), "lora_embedding_A": Layout(1), "lora_embedding_B": PARTIAL}
# PEFT's variants of LoRA whose factors act as plain ones do. Others use the same names for something else.
_SPLIT_VARIANTS = ("Dora", "ALora", "MiCA")


@dataclass(frozen=True)
class Style:
    behaviour: layers.Behaviour | None
    layouts: Mapping[str, Layout] | Layout


STYLES = {
    "colwise": Style(layers.column, _WITH_DORA),
    "colwise_gather_output": Style(layers.column_then_gather, _WITH_DORA),
    "rowwise": Style(layers.row, _BY_INPUT),
    "rowwise_split_input": Style(layers.split_then_row, _BY_INPUT),
    "embedding_rowwise": Style(layers.lookup, _BY_TOKEN),
    "vocabulary": Style(layers.column_of_logits, _BY_OUTPUT),
    "replicated_with_grad_allreduce": Style(None, PARTIAL),
    "mla_kv_a_proj": Style(layers.shared_tail, WHOLE),
    "replicated": Style(None, WHOLE),
}


@dataclass(frozen=True)
class Layer:
    name: str
    module: nn.Module  # The outermost wrapper, if adapters wrap it.
    parent: nn.Module
    style: str
    extent: int


@dataclass(frozen=True)
class TensorParallelPlan:
    layers: list[Layer]
    layouts: dict[Slot, Layout]  # Parameters that are absent are whole.


def without_peft(model: nn.Module) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]


def innermost(module: Any) -> Any:
    while (inner := getattr(module, "base_layer", None) or getattr(module, "original_module", None)) is not None:
        module = inner
    return module


def variant_of(layer: nn.Module, adapter: str) -> str:
    """What PEFT calls this adapter's variant of LoRA, as "Dora". Empty for the plain kind."""
    variant = getattr(layer, "lora_variant", {}).get(adapter)
    return "" if variant is None else re.sub(r"(Linear|Embedding)?Variant$", "", type(variant).__name__)


def head_of(model: nn.Module) -> nn.Module | None:
    base = without_peft(model)
    return base.get_output_embeddings() if hasattr(base, "get_output_embeddings") else None


def resolve(model: nn.Module, patterns: Mapping[str, str] | None, size: int) -> TensorParallelPlan:
    """Checks all that can be checked, and changes nothing."""
    base = without_peft(model)
    modules = dict(base.named_modules())
    styles = _match(modules, _own_patterns(base) if patterns is None else patterns, must_match=patterns is not None)
    _add_vocabulary(styles, modules, head_of(model), own_plan=patterns is None)
    plan = TensorParallelPlan([], {})
    for name, style in styles.items():
        module, parent = modules[name], modules[name.rpartition(".")[0]]
        extent = _lay_out(name, module, style, size, plan.layouts)
        if style == "mla_kv_a_proj":
            extent = getattr(parent, "qk_rope_head_dim", 0) or base.config.qk_rope_head_dim
        plan.layers.append(Layer(name, module, parent, style, extent))
    _check_heads(plan, size)
    _check_prefixes(model, plan)
    for layer in plan.layers:
        splits = isinstance(STYLES[layer.style].layouts, Mapping)
        if splits and AxisGroup("", size - 1, size).span(layer.extent)[1] == 0:
            fits = [n for n in range(1, size) if AxisGroup("", n - 1, n).span(layer.extent)[1]]
            raise ValueError(f"{layer.name} has {layer.extent} features, too few for tp={size}. tp can be {fits}.")
    _check_ties(modules, plan)
    extents = {layer.extent for layer in plan.layers if layer.style.startswith(("colwise", "rowwise"))}
    if any(extent % size for extent in extents) and has_dropout(model):
        # Ranks would draw different amounts of random numbers, and then disagree on what all of them hold.
        raise ValueError(
            f"With dropout, tp={size} must divide the split features, {sorted(extents)}. "
            f"tp can be {', '.join(map(str, divisors(math.gcd(*extents))))}; or switch dropout off."
        )
    return plan


def has_dropout(model: nn.Module) -> bool:
    return any(
        isinstance(rate, float) and rate > 0
        for module in model.modules()
        for name, rate in vars(module).items()
        if "drop" in name or (name == "p" and "Dropout" in type(module).__name__)
    )


def split_dropouts(plan: TensorParallelPlan) -> list[tuple[str, Any, str]]:
    """The rates of dropout on split activations: each one's name, its holder, and its attribute there."""
    found = []
    for prefix, parent in {x.name.rpartition(".")[0]: x.parent for x in plan.layers if x.style == "colwise"}.items():
        styles = {layer.module: layer.style for layer in plan.layers if layer.parent is parent}
        rates = {name: (parent, name) for name, rate in vars(parent).items() if "drop" in name and type(rate) is float}
        split, between = False, set()
        for name, child in parent.named_children():
            split = styles[child] == "colwise" if child in styles else split
            if isinstance(child, nn.Dropout):
                rates[name] = child, "p"
                between.update([name] * split)
        for name, (holder, attribute) in rates.items():
            # Only a Sequential tells what its code does. Elsewhere the names must.
            on_heads = _is_attention(parent) and not any(word in name for word in ("resid", "output", "proj"))
            if name in between or (not isinstance(parent, nn.Sequential) and (on_heads or "act" in name)):
                found.append((f"{prefix}.{name}".lstrip("."), holder, attribute))
    return found


def _is_attention(module: nn.Module) -> bool:
    return "attention" in type(module).__name__.lower() or hasattr(module, "head_dim")


def _own_patterns(base: Any) -> dict[str, str]:
    patterns = dict(getattr(base, "tp_plan", None) or getattr(base, "_tp_plan", None) or {})
    experts = [pattern for pattern in patterns if "experts" in pattern.split(".")]
    if experts:
        warnings.warn("tp leaves routed experts whole on every rank. To split their memory, use fsdp.", stacklevel=4)
    patterns = {pattern: style for pattern, style in patterns.items() if pattern not in experts}
    if not any("*" in pattern for pattern in patterns):
        raise ValueError(
            f"{type(base).__name__} has no tensor-parallel plan of its own. Pass one, such as "
            "plan={'*.up_proj': 'colwise', '*.down_proj': 'rowwise'}, or use the dp and fsdp axes."
        )
    return patterns


def _match(modules: Mapping[str, nn.Module], patterns: Mapping[str, str], must_match: bool) -> dict[str, str]:
    """A pattern matches the end of a name. The last pattern to match wins."""
    styles = {}
    for pattern, style in patterns.items():
        tail = pattern.removeprefix("base_model.model.")
        names = [name for name in modules if name and (fnmatchcase(name, tail) or fnmatchcase(name, f"*.{tail}"))]
        if not isinstance(style, str) or (style not in STYLES and (names or must_match)):
            raise ValueError(f"{pattern!r} has the unknown style {style!r}. Pass a plan= of {', '.join(STYLES)}.")
        if must_match and not names:
            examples = [name for name, module in modules.items() if isinstance(module, nn.Linear)][:3]
            raise ValueError(f"The plan's pattern {pattern!r} matches no module. Names look like {examples}.")
        styles.update(dict.fromkeys(names, style))
    # A pattern that ends in * also matches what is inside its layers.
    ancestors = {name: [name[:i] for i, letter in enumerate(name) if letter == "."] for name in styles}
    return {name: style for name, style in styles.items() if not any(a in styles for a in ancestors[name])}


def _add_vocabulary(styles: dict[str, str], modules: Mapping[str, nn.Module], head: Any, own_plan: bool) -> None:
    """The head is split by vocabulary unless the plan says otherwise, and an embedding tied to it follows."""
    name = next((name for name, module in modules.items() if module is head), None)
    if name is None or not isinstance(innermost(head), nn.Linear):
        return
    if own_plan or styles.get(name, "colwise") in ("colwise", "colwise_gather_output"):
        styles[name] = "vocabulary"
    for other, module in modules.items():
        core = innermost(module)
        tied = isinstance(core, nn.Embedding) and core.weight is innermost(head).weight
        if tied and styles[name] == "vocabulary" and not any(other.startswith(f"{known}.") for known in styles):
            styles.setdefault(other, "embedding_rowwise")


def _is_transposed(core: nn.Module) -> bool:
    """transformers' Conv1D is a linear layer with its weight stored as [in, out]."""
    return hasattr(core, "nf") and hasattr(core, "weight")


def role_of(path: str) -> str:
    parts = path.split(".")
    adapter = next((part for part in parts if part.startswith("lora_")), None)
    if adapter is None:
        return parts[-1] if parts[0] in (parts[-1], "base_layer", "original_module", "modules_to_save") else path
    return adapter if adapter.startswith("lora_embedding") else f"{adapter}.{parts[-1]}"


def _lay_out(name: str, module: nn.Module, style: str, size: int, layouts: dict[Slot, Layout]) -> int:
    """Adds the layouts of a layer's parameters, and returns the extent of the axis that is split."""
    table, core = STYLES[style].layouts, innermost(module)
    cure = "Leave the layer and its partners out of plan=, or use the dp and fsdp axes."
    extent = 0
    if isinstance(table, Mapping):
        fits = isinstance(core, nn.Embedding if table is _BY_TOKEN else nn.Linear)
        fits = fits or (table is not _BY_TOKEN and _is_transposed(core))
        if not fits or not (type(core.weight) is nn.Parameter or is_quantized(core)):
            raise ValueError(f"{name} is a {type(core).__name__}, which the style {style!r} cannot split. {cure}")
        for adapter in getattr(module, "lora_variant", ()):
            if (variant := variant_of(module, adapter)) not in _SPLIT_VARIANTS:
                raise ValueError(f"The style {style!r} cannot split the {variant} adapter of {name}. {cure}")
    for path, parameter in module.named_parameters(remove_duplicate=False):
        owner, _, leaf = path.rpartition(".")
        layout = table.get(role_of(path)) if isinstance(table, Mapping) else table
        if layout is None:
            raise ValueError(f"The style {style!r} cannot split {name}.{path}. {cure}")
        if layout.axis is not None and role_of(path) == "weight":
            layout = Layout(1 - layout.axis) if _is_transposed(core) else layout
            shape = (core.out_features, core.in_features) if is_quantized(core) else parameter.shape
            extent = shape[layout.axis or 0]
        layouts[module.get_submodule(owner), leaf] = layout
    return extent


def _check_heads(plan: TensorParallelPlan, size: int) -> None:
    counts: dict[str, int] = {}
    for layer in plan.layers:
        parent = layer.parent
        if layer.style != "colwise":
            continue
        is_attention = _is_attention(parent)
        found = {
            attribute: count
            for source in (getattr(parent, "config", None) if is_attention else None, parent if is_attention else None)
            for attribute in ("num_attention_heads", "num_key_value_heads", "num_heads", "n_heads", "n_head")
            if isinstance(count := getattr(source, attribute, None), int)
        }
        if not found and isinstance(width := getattr(parent, "head_dim", None), int):
            found = {"heads": layer.extent // width}
        if any(count % size for count in found.values()):
            counts = found
            break
    if counts:
        raise ValueError(
            f"tp={size} does not divide the attention heads ({', '.join(f'{k}={v}' for k, v in counts.items())}). "
            f"tp can be {', '.join(map(str, divisors(math.gcd(*counts.values()))))}; give the rest to dp or fsdp."
        )


def _check_prefixes(model: nn.Module, plan: TensorParallelPlan) -> None:
    kinds = {config.peft_type for config in getattr(model, "peft_config", {}).values()}
    splits_heads = any(layer.style == "colwise" and _is_attention(layer.parent) for layer in plan.layers)
    if splits_heads and kinds & {"PREFIX_TUNING", "CARTRIDGE"}:
        raise ValueError(
            "Prefix tuning makes keys and values for all heads, which tp splits. "
            "Leave attention out of plan=, or use the dp and fsdp axes."
        )


def _check_ties(modules: Mapping[str, nn.Module], plan: TensorParallelPlan) -> None:
    seen: dict[int, tuple[str, int | None]] = {}
    for name, module in modules.items():
        for leaf, parameter in module.named_parameters(recurse=False):
            axis = plan.layouts.get((module, leaf), WHOLE).axis
            first, first_axis = seen.setdefault(id(parameter), (f"{name}.{leaf}", axis))
            if axis != first_axis:
                raise ValueError(f"{first} and {name}.{leaf} are one parameter. Split both alike in plan=, or neither.")


def install(plan: TensorParallelPlan, tp: AxisGroup) -> None:
    """Gives each layer its behaviour."""
    for layer in plan.layers:
        module: Any = layer.module
        parent: Any = layer.parent
        behaviour = STYLES[layer.style].behaviour
        if behaviour is None:
            continue
        module.tp_share = layers.Share(tp, layer.extent)
        start, length = tp.span(layer.extent)
        for inner in layer.module.modules():
            layout = plan.layouts.get((inner, "weight"), WHOLE)
            if _is_transposed(inner) and layout.axis == 1:
                inner.nf = length  # type: ignore[assignment]
            if isinstance(inner, nn.Embedding) and inner.padding_idx is not None:
                inner.padding_idx = inner.padding_idx - start if 0 <= inner.padding_idx - start < length else None
            if layer.style.startswith("rowwise") and type(inner) is nn.Dropout:
                inner.tp_share = module.tp_share
                layers.behave(inner, layers.dropout_of_part)
            if layer.style == "vocabulary" and isinstance(inner, nn.Linear) and layout.axis == 0:
                inner.tp_share = module.tp_share
                layers.behave(inner, layers.defer_logits, traced=False)
        if behaviour in (layers.column, layers.column_then_gather):
            siblings = sum(other.parent is parent and other.style.startswith("colwise") for other in plan.layers)
            if siblings > 1 and not hasattr(parent, "column_inputs") and type(parent).forward is not nn.Module.forward:
                parent.column_inputs = layers.Inputs()
                layers.behave(parent, layers.parent_of_columns)
            module.sibling_inputs = getattr(parent, "column_inputs", None) or layers.Inputs()
        layers.behave(module, behaviour, traced=layer.style != "vocabulary")
