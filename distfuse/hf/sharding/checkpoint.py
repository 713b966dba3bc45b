"""Loading safetensors straight into shards, and saving shards as one whole."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from distfuse.internals import distributed_api as api

Slot = tuple[nn.Module, str]
Reader = Callable[[Slot, tuple[slice, ...]], Tensor]
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")


def open_weights(model: nn.Module, weights: str | os.PathLike[str] | None) -> Reader:
    """Finds a value for every tensor on the meta device, and returns the function that reads a part of one."""
    from distfuse.hf.sharding.tp_plan import without_peft

    base = without_peft(model)
    if weights is None:
        if empty := [name for name, t in (*model.named_parameters(), *model.named_buffers()) if t.is_meta]:
            raise ValueError(f"{empty[0]} is on the meta device. Pass weights=, a safetensors file or folder.")
        return lambda slot, index: getattr(*slot)[index]
    if not any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("weights= fills parameters on the meta device, and there are none. Build the model there.")
    if any(parameter.is_meta for parameter in _prompt_encoders(model).parameters()):
        raise ValueError("weights= cannot start a learned prompt. Call get_peft_model outside torch.device('meta').")
    from safetensors import safe_open

    stored: dict[str, tuple[Path, list[int]]] = {}
    for path in _files(Path(weights)):
        with safe_open(path, "pt") as file:
            stored.update({key: (path, file.get_slice(key).get_shape()) for key in file.keys()})  # noqa: SIM118
    with torch.device("cpu"):
        _start_adapters(model)
        _compute_buffers(base)

    names: dict[int, list[str]] = {}
    slots: dict[Slot, Tensor] = {}
    for prefix, module in base.named_modules():
        for leaf, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if tensor.is_meta:
                slots[module, leaf] = tensor
                names.setdefault(id(tensor), []).append(_WRAPPERS.sub("", f"{prefix}.{leaf}").lstrip("."))
    keys = {slot: _find(base, names[id(tensor)], tensor, stored, weights) for slot, tensor in slots.items()}

    def read(slot: Slot, index: tuple[slice, ...]) -> Tensor:
        with safe_open(stored[keys[slot]][0], "pt") as file:
            # A copy, or the part would keep the whole file mapped.
            return (file.get_slice(keys[slot])[index] if index else file.get_tensor(keys[slot])).clone()

    return read


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if (index := path / "model.safetensors.index.json").is_file():
        return [path / name for name in sorted(set(json.loads(index.read_text())["weight_map"].values()))]
    if files := sorted(path.glob("model.safetensors")) or sorted(path.glob("*.safetensors")):
        return files
    raise FileNotFoundError(
        f"{path} holds no .safetensors file. For a model on the Hub, pass huggingface_hub.snapshot_download(name)."
    )


def _find(base: Any, names: list[str], tensor: Tensor, stored: dict[str, tuple[Path, list[int]]], where: Any) -> str:
    """A tied parameter is stored under any one of its names, and a backbone alone without its prefix."""
    prefix = f"{getattr(base, 'base_model_prefix', '')}."
    candidates = [form for name in names for form in (name, name.removeprefix(prefix), prefix + name)]
    if getattr(getattr(base, "config", None), "tie_word_embeddings", False):
        ties = getattr(base, "all_tied_weights_keys", {})
        candidates += [form for name in names if name in ties for form in (ties[name], ties[name].removeprefix(prefix))]
    key = next((candidate for candidate in candidates if candidate in stored), None)
    if key is None:
        raise ValueError(
            f"{where} has no {names[0]}. Give that parameter a real value before shard; or, if transformers renames "
            "this model's weights as it loads them, save them once with save_pretrained(save_original_format=False)."
        )
    if f"{key}.absmax" in stored:
        raise ValueError(
            f"{where} is stored in 4 bits, which weights= cannot read. Load it with from_pretrained(..., "
            "device_map='cpu') and shard that, or pass its 16-bit files with quantization_config=."
        )
    if stored[key][1] != list(tensor.shape):
        raise ValueError(
            f"{key} is {stored[key][1]} in {where}, but {list(tensor.shape)} in the model's configuration."
        )
    return key


def _start_adapters(model: Any) -> None:
    """PEFT puts new adapters on the meta device beside their layers. They are small: each rank starts them whole."""
    from distfuse.hf.sharding.tp_plan import variant_of

    for name, layer in model.named_modules():
        for adapter in getattr(layer, "r", ()) if hasattr(layer, "reset_lora_parameters") else ():
            factors = [
                (owner, leaf)
                for path, parameter in layer.named_parameters()
                if path.startswith("lora_") and path.split(".")[1] == adapter and parameter.is_meta
                for owner, leaf in [(layer.get_submodule(path.rpartition(".")[0]), path.rpartition(".")[2])]
            ]
            if not factors:
                continue
            config = model.peft_config[adapter]
            if variant_of(layer, adapter) not in ("", "ALora") or config.init_lora_weights not in (True, "gaussian"):
                raise ValueError(
                    f"The adapter of {name} starts in a way of its own, which weights= cannot follow. "
                    "Use plain LoRA with init_lora_weights=True or 'gaussian', or load the model on the CPU."
                )
            for owner, leaf in factors:
                old = api.parameter_slots(owner)[leaf]
                api.parameter_slots(owner)[leaf] = nn.Parameter(torch.zeros_like(old, device="cpu"), old.requires_grad)
            layer.reset_lora_parameters(adapter, config.init_lora_weights)


def _compute_buffers(base: Any) -> None:
    """Buffers that no checkpoint holds, such as rotary frequencies, come from transformers' own initialisation."""
    saved = set(base.state_dict())

    def visit(prefix: str, module: Any, owner: Any) -> None:
        owner = module if hasattr(module, "_init_weights") else owner
        empty = {n: b for n, b in module.named_buffers(recurse=False) if b.is_meta and prefix + n not in saved}
        for name, buffer in empty.items():
            marker = torch.nan if buffer.is_floating_point() else 0
            setattr(module, name, torch.full_like(buffer, marker, device="cpu"))
        if empty and owner is not None:
            owner._init_weights(module)
        for name in empty:
            if owner is None or getattr(module, name).isnan().any():
                raise ValueError(
                    f"The buffer {prefix}{name} is on the meta device, and no checkpoint holds it. "
                    "Build the model under accelerate.init_empty_weights(), which keeps buffers real."
                )
        for name, child in module.named_children():
            visit(f"{prefix}{name}.", child, owner)

    visit("", base, None)


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes what `save_pretrained` would in one process: a PEFT model's adapters, or else the whole model.

    Every rank must call it. Rank 0 writes, and all return once it has.
    """
    if not hasattr(model, "save_pretrained"):
        raise TypeError(
            f"save takes a PEFT or transformers model, not a {type(model).__name__}. "
            "For others, use torch.distributed.checkpoint."
        )
    _save(model, folder, {})


def _save(model: Any, folder: str | os.PathLike[str], options: dict[str, Any]) -> None:
    from safetensors import SafetensorError

    from distfuse.mesh.world import init

    if not hasattr(model, "peft_config") and any(hasattr(module, "four_bits") for module in model.modules()):
        raise ValueError("Split 4-bit weights cannot be saved. Save the adapters, from the PEFT model that has them.")
    first = init().rank == 0
    with api.labelled("distfuse.save, which every rank must call"):
        embeddings = options.get("save_embedding_layers", "auto")
        state = whole_state(model, keep=first, only_saved=True, embeddings=embeddings)
        failure: list[Any] = [None]
        try:
            if first:
                Path(folder).mkdir(parents=True, exist_ok=True)
                model.save_pretrained(os.fspath(folder), **options | {"state_dict": state})
        except OSError as error:
            failure = [error]
        except SafetensorError as error:  # Its word for a full disk too.
            failure = [OSError(f"Cannot write the weights to {folder}: {error}")]
        dist.broadcast_object_list(failure)
    if failure[0] is not None:  # On every rank, so that the program can try another folder.
        raise failure[0]


def whole_state(
    model: nn.Module, keep: bool, only_saved: bool = False, embeddings: bool | str = "auto"
) -> dict[str, Tensor]:
    """The state dict of one process, on the CPU of the ranks that `keep` it. Every rank must call it.

    With `only_saved`, what `save_pretrained` leaves out is not gathered, and stands on the meta device.
    `embeddings` is PEFT's `save_embedding_layers`.
    """
    from distfuse.mesh.placement import whole

    _reshard(model)
    state = model.state_dict(keep_vars=True)
    wanted = [_saved_names(model, state, embeddings) if only_saved and dist.get_rank() == 0 else list(state)]
    dist.broadcast_object_list(wanted)
    gathered = {name: torch.empty(t.shape, dtype=t.dtype, device="meta") for name, t in state.items()}
    copies: dict[int, Tensor] = {}  # Tied parameters stay one tensor.
    for name in wanted[0]:
        tensor = whole(state[name])
        if keep:
            gathered[name] = copies.setdefault(id(state[name]), tensor.detach().cpu())
    return OrderedDict(gathered if keep else {})  # accelerate unties parameters only in one of these.


def _reshard(model: Any) -> None:
    for module in model.modules():
        if hasattr(module, "reshard"):
            module.reshard()


def save_and_load_whole(model: nn.Module) -> None:
    """Makes `save_pretrained` write, and `load_state_dict` take, the tensors of one process."""
    from distfuse.hf.sharding.tp_plan import without_peft

    for loaded in (model, *_prompt_encoders(model).modules()):  # PEFT loads a prompt straight into its embedding.
        loaded.register_load_state_dict_pre_hook(_take_parts)
    for saved in (model, without_peft(model)):  # The second is what `merge_and_unload` returns.
        if hasattr(saved, "save_pretrained"):
            vars(saved)["save_pretrained"] = types.MethodType(_save_pretrained, saved)


def _take_parts(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    from distfuse.mesh.placement import part_of

    _reshard(model)
    for name, like in model.named_parameters(prefix.rstrip("."), remove_duplicate=False):
        if name in state:
            state[name] = part_of(state[name], like)


def _save_pretrained(model: Any, save_directory: str | os.PathLike[str], **options: Any) -> None:
    if options.get("state_dict") is None:
        _save(model, save_directory, options)
    elif options["state_dict"]:  # It is empty on the ranks that do not write.
        with _prompt_encoders_holding(model, lambda name, _: options["state_dict"][name]):
            type(model).save_pretrained(model, save_directory, **options)


def _prompt_encoders(model: nn.Module) -> nn.Module:
    """Those of PEFT's prompt learning, which lie outside the base model."""
    return api.child_slots(model).get("prompt_encoder", nn.Module())


@contextlib.contextmanager
def _prompt_encoders_holding(model: nn.Module, value: Callable[[str, Tensor], Tensor]) -> Iterator[None]:
    """PEFT saves a prompt by running its encoder, whatever state it is given, and here on one rank alone."""
    held = [
        (f"{prefix}.{leaf}", api.parameter_slots(module), leaf, parameter)
        for prefix, module in _prompt_encoders(model).named_modules(prefix="prompt_encoder")
        for leaf, parameter in module.named_parameters(recurse=False)
    ]
    try:
        for name, slots, leaf, parameter in held:
            slots[leaf] = nn.Parameter(value(name, parameter).to(parameter.device), requires_grad=False)
        yield
    finally:
        for _, slots, leaf, parameter in held:
            slots[leaf] = parameter


def whole_optimizer_state(optimizer: torch.optim.Optimizer, keep: bool) -> dict[str, Any]:
    """As `whole_state`, for an optimizer."""
    from distfuse.mesh.placement import whole

    def gather(tensor: Tensor) -> Tensor | None:
        tensor = whole(tensor)
        return tensor.cpu() if keep else None

    state = optimizer.state_dict()
    return state | {"state": {n: api.map_instances(Tensor, gather, state["state"][n]) for n in sorted(state["state"])}}


def take_optimizer_parts(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """A hook that lets `load_state_dict` take what `whole_optimizer_state` gave, on any mesh."""
    from distfuse.mesh.placement import part_of

    numbers = [number for group in state["param_groups"] for number in group["params"]]
    parameters = dict(zip(numbers, (parameter for group in optimizer.param_groups for parameter in group["params"])))
    parts = {
        number: api.map_instances(Tensor, functools.partial(part_of, like=parameters[number]), values)
        for number, values in state["state"].items()
        if number in parameters
    }
    return state | {"state": state["state"] | parts}


def _saved_names(model: Any, state: dict[str, Tensor], embeddings: Any) -> list[str]:
    if not hasattr(model, "peft_config"):
        return list(state)
    from peft import get_peft_model_state_dict

    stand_ins = {name: torch.empty(tensor.shape, device="meta") for name, tensor in state.items()}
    with _prompt_encoders_holding(model, lambda _, like: torch.zeros(like.shape, dtype=like.dtype)):
        chosen = [
            get_peft_model_state_dict(model, dict(stand_ins), adapter, save_embedding_layers=embeddings)
            for adapter in model.peft_config
        ]
    ids = {id(tensor) for tensors in chosen for tensor in tensors.values()}
    return [name for name, t in stand_ins.items() if id(t) in ids or set(name.split(".")) & set(model.peft_config)]
