"""Loads the tokenizer and the model, puts the adapters on, and merges them in."""

import importlib.util
import re
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors import SafetensorError

from distfuse.hf.finetune.errors import InputError, writing
from distfuse.hf.finetune.options import Options
from distfuse.hf.four_bits import nf4

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_dtype(name: str, device: torch.device) -> str:
    if name == "fp16" and device.type == "cpu":
        raise InputError("--dtype fp16 needs a GPU for its loss scaling. Use fp32 on a CPU.")
    if name != "auto":
        return name
    # Most CPUs emulate bf16, many times slower than fp32.
    return "bf16" if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"


def load(auto_class: Any, name: str, **options: Any) -> Any:
    try:
        return auto_class.from_pretrained(name, trust_remote_code=False, **options)
    except SafetensorError as error:
        raise InputError(f"The weights of {name} are damaged ({error}). Download or copy them again.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load {name}. Give a causal language model's name or folder. {error}") from None


def load_tokenizer(options: Options) -> Any:
    tokenizer = load(transformers.AutoTokenizer, options.model)
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:  # Without files, transformers makes an empty one.
        raise InputError(f"{options.model} has no tokenizer. Save the model's tokenizer into that folder.")
    if options.chat_template:
        try:
            tokenizer.chat_template = options.chat_template.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"Cannot read --chat-template: {error}. Give a UTF-8 Jinja file.") from None
    return tokenizer


def load_config(options: Options) -> Any:
    """Also refuses what would fail only after the weights are loaded, or after training."""
    config = load(transformers.AutoConfig, options.model)
    if options.load_in_4bit and not importlib.util.find_spec("bitsandbytes"):
        raise InputError("--load-in-4bit needs bitsandbytes. Install it with: pip install bitsandbytes")
    if options.merge and getattr(config, "quantization_config", None):
        raise InputError(
            f"{options.model} is stored quantized, and --merge would round the adapter away. Drop --merge."
        )
    return config


def splits_nf4(options: Options) -> bool:
    """Then `shard` quantizes the weights, so that no GPU holds them all."""
    return options.load_in_4bit and not {"fsdp", "ep", "tp"}.isdisjoint(options.mesh or ())


def load_adapted(options: Options, device: torch.device) -> Any:
    dtype = DTYPES[options.dtype]
    extra = {}
    if options.load_in_4bit and not splits_nf4(options):
        extra = {"quantization_config": nf4(dtype), "device_map": {"": device}}
    model = load(transformers.AutoModelForCausalLM, options.model, dtype=dtype, **extra)
    model.config.use_cache = False
    for layer in model.modules():  # On such a CPU, evaluating would repack 4-bit weights in place, for inference only.
        if getattr(layer, "support_avx512bf16_for_cpu", False):
            layer.support_avx512bf16_for_cpu = False
    if options.gradient_checkpointing:
        model.gradient_checkpointing_enable()
    return adapt(model, options)


def adapt(model: Any, options: Options) -> Any:
    alpha = options.lora_alpha or 2 * options.rank
    lora = peft.LoraConfig(
        r=options.rank,
        lora_alpha=int(alpha) if alpha % 1 == 0 else alpha,  # type: ignore[arg-type]
        lora_dropout=options.lora_dropout,
        target_modules=options.lora_targets or "all-linear",
        task_type="CAUSAL_LM",
    )
    matrices = {name.removesuffix(".weight") for name, weight in model.named_parameters() if weight.ndim > 1}
    known = ", ".join(sorted({name.rpartition(".")[2] for name in matrices}))
    try:
        if not options.lora_targets and not options.lora_routers and (routers := _routers(model)):
            lora = _without(routers, lora, model)
        transformers.set_seed(options.seed)
        model = peft.get_peft_model(model, lora)
    except ValueError as error:
        cure = f"Change the --lora options; its layers are {known}."
        raise InputError(f"Cannot put these adapters on {options.model}: {str(error).rstrip('.')}. {cure}") from None
    # PEFT is content if one of the names matches. It renames those that it knows as a part of stacked experts.
    adapted = [f".{name}" for name in (*model.targeted_module_names, *model.targeted_parameter_names)]
    for target in sorted(model.peft_config["default"].target_modules if options.lora_targets else ()):
        if not any(name.endswith(f".{target}") for name in adapted):
            raise InputError(f"{options.model} has no layer {target}. Choose --lora-targets from: {known}.")
    return model


def _routers(model: Any) -> list[str]:
    """What weighs the experts stands beside them, and is called a router or a gate."""
    return [
        f"{path}.{name}"
        for path, module in model.named_modules()
        for name, _ in module.named_children()
        if name == "router" or (name.endswith("gate") and hasattr(module, "experts"))
    ]


def _without(routers: list[str], lora: Any, model: Any) -> Any:
    """PEFT's "all-linear" takes in stacked experts too, in ways of its own, so it is asked on an empty model."""
    with torch.device("meta"):
        lora = peft.get_peft_model(type(model)(model.config), lora).peft_config["default"]
    weights = [f"{router}.weight" for router in routers]
    if lora.target_parameters:
        lora.target_parameters = [
            name for name in sorted(lora.target_parameters) if not any(w.endswith(f".{name}") for w in weights)
        ]
    names = sorted({".".join(router.split(".")[-2:]) for router in routers})
    lora.exclude_modules = rf".*\.({'|'.join(map(re.escape, names))})(\..*)?"
    return lora


def merge(options: Options, tokenizer: Any, folder: Path) -> None:
    """From the saved adapter and the model's own weights, on the CPU: the one in training may be sharded or 4-bit."""
    base = load(transformers.AutoModelForCausalLM, options.model, dtype=DTYPES[options.dtype])
    head, embedding = base.get_output_embeddings(), base.get_input_embeddings()
    model = peft.PeftModel.from_pretrained(base, str(options.output), torch_device="cpu")
    adapted = base.get_output_embeddings() is not head or base.get_input_embeddings() is not embedding
    if adapted and head.weight is embedding.weight:  # The adapter of one would be merged into both.
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        base.config.tie_word_embeddings = base.config.get_text_config().tie_word_embeddings = False
    merged = model.merge_and_unload()
    with writing(folder):
        merged.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
