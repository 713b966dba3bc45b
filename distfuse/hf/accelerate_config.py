"""What an accelerate config asks for, from its file or from the variables that `accelerate launch` makes of it."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


class Refusal(ValueError):
    """A setting that cannot be honoured. The message names it and the cure."""


@dataclass(frozen=True)
class Settings:
    """None leaves a choice to the script or the launcher."""

    processes: int | None = None
    machines: int | None = None
    device: str | None = None
    precision: str | None = None
    accumulation: int | None = None
    mesh: Mapping[str, int] | None = None
    blocks: tuple[str, ...] = ()
    reshard: bool = True
    checkpointing: bool = False
    load_once: bool = False
    variables: Mapping[str, str] = field(default_factory=dict)


_SWITCH = ("true", "false")
_UNSET = ("none", "", "{}", "[]")
# Each setting's values that are honoured, in lower case, and what to do about any other.
_CHOICES: dict[str, tuple[tuple[str, ...], str]] = {
    "compute_environment": (("local_machine",), "Use LOCAL_MACHINE."),
    "distributed_type": (
        ("false", "multi_cpu", "multi_gpu", "fsdp"),
        "Use NO, MULTI_CPU, MULTI_GPU, or FSDP to shard.",
    ),
    "mixed_precision": (("false", "bf16", "fp16"), "Use no, bf16 or fp16."),
    "dynamo_backend": (("false",), "distfuse compiles the model in its place: remove it."),
    "fsdp_version": (("2",), "Set fsdp_version: 2."),
    "fsdp_auto_wrap_policy": (("transformer_based_wrap",), "Use TRANSFORMER_BASED_WRAP."),
    "fsdp_state_dict_type": (("full_state_dict",), "Set FULL_STATE_DICT: those checkpoints resume on any mesh."),
    "fsdp_sharding_strategy": (("full_shard", "1"), "Use fsdp_reshard_after_forward and parallelism_config."),
    "parallelism_config_sp_size": (("1",), "Set it to 1, and use parallelism_config_cp_size."),
    **dict.fromkeys(
        [
            "fsdp_offload_params",
            "fsdp_activation_checkpointing_offload",
            "downcast_bf16",
            "tpu_use_cluster",
            "ipex",
            "use_xpu",
        ],
        (("false",), "Set it to false."),
    ),
    **dict.fromkeys(
        [
            "use_cpu",
            "debug",
            "enable_cpu_affinity",
            "fsdp_reshard_after_forward",
            "fsdp_activation_checkpointing",
            "fsdp_cpu_ram_efficient_loading",
        ],
        (_SWITCH, "Use true or false."),
    ),
}
_COUNTS = {"num_processes", "num_machines", "gradient_accumulation_steps"}
_AXES = {"parallelism_config_dp_replicate_size": "dp", "parallelism_config_dp_shard_size": "fsdp"}
_AXES |= {f"parallelism_config_{axis}_size": axis for axis in ("ep", "cp", "tp")}  # accelerate itself has no ep.
_TEXTS = {"gpu_ids", "main_process_ip", "fsdp_transformer_layer_cls_to_wrap"}
# How to start the ranks, which the launcher has done.
_OF_THE_LAUNCHER = {"machine_rank", "main_process_port", "rdzv_backend", "same_network", "mpirun_config"}
# These only qualify something that is refused above, or that accelerate's own FSDP2 has no use for.
_WITHOUT_EFFECT: tuple[str, ...] = ("dynamo_", "parallelism_config_cp_", "parallelism_config_sp_", "fp8_config")
_WITHOUT_EFFECT += ("tpu_", "main_training_", "commands", "command_file")
_OF_FSDP1 = {"sync_module_states", "use_orig_params", "backward_prefetch", "forward_prefetch", "min_num_params"}
_OF_FSDP1 |= {"backward_prefetch_policy"}  # Its name in older configs.
_SECTIONS = {"fsdp_config": "fsdp_", "dynamo_config": "dynamo_", "parallelism_config": "parallelism_config_"}
_SECTIONS |= {"ipex_config": ""}


def read_file(path: Path) -> Settings:
    try:
        import yaml
    except ImportError:
        raise Refusal("--config needs accelerate: pip install accelerate") from None
    try:
        config = yaml.safe_load(path.read_bytes())  # JSON is YAML too.
    except (OSError, yaml.YAMLError) as error:
        raise Refusal(f"Cannot read the config {path}: {error}") from None
    if not isinstance(config, dict) or "distributed_type" not in config:
        raise Refusal(f"{path} has no distributed_type, so it is no accelerate config. `accelerate config` writes one.")
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if key in _SECTIONS and isinstance(value, dict):
            flat |= {_SECTIONS[key] + str(name).removeprefix(_SECTIONS[key]): inner for name, inner in value.items()}
        else:
            flat[str(key)] = value
    if _word(flat.pop("fp16", False)) == "true":  # As accelerate reads older configs.
        flat.setdefault("mixed_precision", "fp16")
    return _settings(flat, str(path))


def launched_by_accelerate(env: Mapping[str, str]) -> bool:
    return "ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION" in env


def take_from_environment(env: MutableMapping[str, str]) -> Settings:
    """Removes the variables that would make accelerate shard the model too."""

    def take(name: str) -> bool:
        return _word(env.pop(name, "false")) in ("true", "1")

    flat: dict[str, Any] = {"dynamo_backend": env.get("ACCELERATE_DYNAMO_BACKEND")}
    flat["mixed_precision"] = env.get("ACCELERATE_MIXED_PRECISION")
    flat["gradient_accumulation_steps"] = env.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS")
    for kind in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
        if take(f"ACCELERATE_USE_{kind}"):
            flat["distributed_type"] = kind
    prefixes = ("FSDP_",) * (flat.get("distributed_type") == "FSDP")
    prefixes += ("PARALLELISM_CONFIG_",) * take("ACCELERATE_USE_PARALLELISM_CONFIG")
    flat |= {name.lower(): env.pop(name) for name in list(env) if name.startswith(prefixes)}
    flat["fsdp_transformer_layer_cls_to_wrap"] = flat.pop("fsdp_transformer_cls_to_wrap", None)
    return _settings(flat, "the accelerate config")


def _word(value: object) -> str:
    """YAML reads a bare `no` as false, so the two are one."""
    word = str(value).lower()
    return {"no": "false", "yes": "true"}.get(word, word)


def _items(value: object) -> list[str]:
    """Of a list, or of a text with commas, which may spell a list."""
    return re.findall(r"""[^\s,\[\]'"]+""", str(value))


def _settings(flat: Mapping[str, Any], source: str) -> Settings:
    given = {key: value for key, value in flat.items() if _word(value) not in _UNSET}
    if given.get("num_processes") == -1:  # accelerate's way to leave it to the launcher.
        del given["num_processes"]
    words = {key: _word(value) for key, value in given.items()}
    kind = words.get("distributed_type")
    if kind == "fsdp":
        given.setdefault("fsdp_version", 1)
    problems = [f"{key}: {value}. {cure}" for key, value in given.items() if (cure := _cure(key, _word(value), kind))]
    if problems:
        raise Refusal(f"distfuse cannot honour these settings of {source}:\n  " + "\n  ".join(problems))

    counts = {key: int(words[key]) for key in _COUNTS if key in words}
    processes = 1 if kind == "false" else counts.get("num_processes")  # For NO, accelerate starts one in any case.
    on_cpu = kind == "multi_cpu" or words.get("use_cpu") == "true"
    if on_cpu and kind == "multi_gpu":
        raise Refusal(f"{source} has use_cpu: true and distributed_type: MULTI_GPU. Use MULTI_CPU.")
    mesh = {axis: int(words[key]) for key, axis in _AXES.items() if key in words}
    if mesh and processes and math.prod(mesh.values()) != processes:
        raise Refusal(
            f"The sizes of parallelism_config in {source} multiply to {math.prod(mesh.values())}, but num_processes "
            f"is {processes}. Make them equal."
        )
    precision = words.get("mixed_precision", "false")
    gpus = ",".join(_items(given.get("gpu_ids", "all")))
    variables = {
        "ACCELERATE_USE_CPU": on_cpu and "true",
        "ACCELERATE_MIXED_PRECISION": precision != "false" and precision,
        "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": words.get("gradient_accumulation_steps"),
        "ACCELERATE_DEBUG_MODE": words.get("debug"),
        "ACCELERATE_CPU_AFFINITY": words.get("enable_cpu_affinity"),
        "CUDA_VISIBLE_DEVICES": _word(gpus) != "all" and gpus,
        "MASTER_ADDR": given.get("main_process_ip"),
    }
    return Settings(
        processes=processes,
        machines=counts.get("num_machines"),
        device="cpu" if on_cpu else "cuda" if kind == "multi_gpu" else None,
        precision=None if precision == "false" else precision,
        accumulation=counts.get("gradient_accumulation_steps"),
        mesh=mesh or ({"fsdp": -1} if kind == "fsdp" else None),
        blocks=tuple(_items(given.get("fsdp_transformer_layer_cls_to_wrap", ""))),
        reshard=words.get("fsdp_reshard_after_forward") != "false",
        checkpointing=words.get("fsdp_activation_checkpointing") == "true",
        load_once=words.get("fsdp_cpu_ram_efficient_loading") == "true",
        variables={name: str(value) for name, value in variables.items() if value},
    )


def _cure(key: str, word: str, kind: str | None) -> str:
    if key.startswith("fsdp_") and kind != "fsdp":
        return "It needs distributed_type: FSDP."
    if key in _CHOICES:
        return "" if word in _CHOICES[key][0] else _CHOICES[key][1]
    if key in _COUNTS or key in _AXES:
        return "" if word.isdecimal() and int(word) > 0 else "Use a positive whole number."
    if key in _TEXTS | _OF_THE_LAUNCHER or key.startswith(_WITHOUT_EFFECT) or key.removeprefix("fsdp_") in _OF_FSDP1:
        return ""
    return "Remove it, or run the script without distfuse."
