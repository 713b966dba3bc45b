"""The job's options, from the command line and from a YAML file."""

import argparse
import dataclasses
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distfuse.capture.budget.sizes import read_budget
from distfuse.capture.log import PADDINGS, PRECISIONS
from distfuse.hf.finetune.errors import InputError
from distfuse.hf.finetune.records import FIELDS

DEFAULT_STEPS = 200
TRACKERS = ("tensorboard", "wandb")
TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _number(kind: type, wanted: str, holds: Callable[[Any], bool]) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if math.isfinite(value := kind(text)) and holds(value):
                return value
        except (ValueError, OverflowError):
            pass
        raise argparse.ArgumentTypeError(f"must be {wanted}, not {text!r}")

    return parse


def _at_least(least: int) -> Callable[[str], int]:
    return _number(int, f"a whole number, at least {least}", lambda value: value >= least)


_positive = _number(float, "a positive number", lambda value: value > 0)
_fraction = _number(float, "at least 0 and below 1", lambda value: 0 <= value < 1)
_seed = _number(int, "a whole number from 0 to 2**32 - 1", lambda value: 0 <= value < 2**32)
_warmup = _number(float, "a number of steps, or a fraction below 1", lambda x: x >= 0 and (x < 1 or x.is_integer()))


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _names(text: str) -> list[str]:
    if not (names := sorted({name.strip() for name in text.split(",")} - {""})):
        raise argparse.ArgumentTypeError("must be names with commas between them")
    return names


def _trackers(text: str) -> list[str]:
    if unknown := set(names := _names(text.lower())) - {*TRACKERS, "none"}:
        raise argparse.ArgumentTypeError(f"takes {' or '.join(TRACKERS)}, not {min(unknown)}")
    return [name for name in names if name != "none"]


def _pairs(text: str, value: str, wanted: str) -> dict[str, str]:
    pairs = [re.fullmatch(rf"\s*(\w+)\s*=\s*({value})\s*", part) for part in text.split(",")]
    found = {pair[1].lower(): pair[2] for pair in pairs if pair}
    if len(found) != len(pairs):
        raise argparse.ArgumentTypeError(f"must give {wanted}")
    return found


def _mesh(text: str) -> dict[str, int]:
    sizes = _pairs(text, r"-?\d+", "each axis once, with its size, as in fsdp=-1,tp=2")
    return {axis: int(size) for axis, size in sizes.items()}


def _columns(text: str) -> dict[str, str]:
    example = "as in prompt=question,response=answer"
    columns = _pairs(text, r".+?", f"each field once, with its column, {example}")
    if unknown := set(columns) - FIELDS:
        raise argparse.ArgumentTypeError(f"{min(unknown)} is none of {', '.join(sorted(FIELDS))}; write it {example}")
    return {field: column.lower() for field, column in columns.items()}


def _option(default: Any, help: str, **declared: Any) -> Any:
    shown = f"{help} (default: {default})" if default else help
    return dataclasses.field(default=default, metadata={"help": shown, **declared})


def _switch(help: str) -> Any:
    return _option(False, help, action="store_true")


# ruff: noqa: RUF009  (`_option` makes a field.)
@dataclasses.dataclass
class Options:
    model: str = _option("", "a model's name on the Hugging Face Hub, or its folder", metavar="MODEL")
    data: str = _option("", "a file, a folder, or a dataset's name on the Hub", metavar="DATA")
    output: Path = _option(Path("out/adapter"), "folder for the adapter and its checkpoints", type=_path)
    dry_run: bool = _switch("check the data, show a row, and stop")
    merge: bool = _switch("also save the model with its adapter merged in, as OUTPUT/merged")

    split: str = _option("train", "of a folder or a Hub dataset")
    subset: str | None = _option(None, "of a Hub dataset that has several")
    columns: dict[str, str] | None = _option(None, "as in prompt=question,response=answer", type=_columns)
    skip_bad_records: bool = _switch("train on the rest")
    data_format: str = _option("auto", "auto goes by suffix and content", choices=["auto", "text", "json", "csv"])
    encoding: str | None = _option(None, "of the data, if it is not UTF-8, UTF-16 or UTF-32")
    chat_template: Path | None = _option(None, "a Jinja file to use in place of the model's", type=_path)
    length: int = _option(512, "most tokens in a row", type=_at_least(2))

    steps: int = _option(0, f"optimizer steps; {DEFAULT_STEPS} without --epochs", type=_at_least(1))
    epochs: float | None = _option(None, "passes over the data, in place of --steps", type=_positive)
    batch_size: int = _option(8, "rows in a step, over all ranks together", type=_at_least(1))
    learning_rate: float = _option(2e-4, "AdamW's, at its peak", type=_positive)
    warmup: float = _option(0, "steps, or a fraction of all steps, in which the learning rate rises", type=_warmup)
    schedule: str = _option("linear", "the learning rate after the warm-up", choices=["linear", "cosine", "constant"])
    seed: int = _option(0, "decides the data's order and the initial adapters", type=_seed)

    rank: int = _option(16, "LoRA's rank", type=_at_least(1))
    lora_alpha: float | None = _option(None, "twice the rank by default", type=_positive)
    lora_dropout: float = _option(0.0, "on the adapters' inputs", type=_fraction)
    lora_targets: list[str] | None = _option(None, "as in q_proj,v_proj; all linears by default", type=_names)
    lora_routers: bool = _switch("adapt the routers of a mixture of experts too")

    held_out: int = _option(64, "rows to hold out; at most a tenth of the data", type=_at_least(1))
    eval_data: str | None = _option(None, "evaluate on all of this, and hold nothing out")
    eval_split: str | None = _option(None, "evaluate on this split of --eval-data, or of DATA")
    eval_every: int | None = _option(None, "steps between evaluations", type=_at_least(1))
    report_to: list[str] | None = _option(None, "tensorboard, wandb, or both with a comma", type=_trackers)
    save_every: int = _option(100, "steps between checkpoints", type=_at_least(1))
    allow_changed_data: bool = _switch("resume although the rows are not the checkpoint's")

    mesh: dict[str, int] | None = _option(None, "of dp, fsdp, ep, cp and tp, as fsdp=-1,tp=2", type=_mesh)
    accumulate: int = _option(1, "split each rank's rows into this many passes", type=_at_least(1))
    dtype: str = _option("auto", "auto: bf16 on a GPU that has it, else fp32", choices=["auto", "fp32", "bf16", "fp16"])
    load_in_4bit: bool = _switch("hold the frozen weights as NF4 (QLoRA)")
    gradient_checkpointing: bool = _switch("recompute activations, to save memory")
    padding: str = _option("auto", "as for distfuse.jit", choices=PADDINGS)
    memory: str | None = _option(None, "a budget for each GPU, such as 24GiB, or auto")
    precision: str | None = _option(None, "fp8 runs the blocks' large linears in 8 bits", choices=PRECISIONS)
    compile: str = _option("distfuse", "eager is plain PyTorch", choices=["distfuse", "eager"])


DECLARED = {field.name: field.metadata for field in dataclasses.fields(Options)}
POSITIONAL = ("model", "data")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def declare(parser: argparse.ArgumentParser) -> None:
    """What is not given stays out of the namespace, so that a file can give it."""
    parser.add_argument("--config", type=_path, metavar="FILE", help="options in YAML; the command line wins")
    for name, declared in DECLARED.items():
        action = parser.add_argument(name if name in POSITIONAL else flag(name), default=argparse.SUPPRESS, **declared)
        action.required = False  # With nargs="?", no option could stand between MODEL and DATA.


def resolve(arguments: argparse.Namespace) -> Options:
    given = {name: value for name, value in vars(arguments).items() if name in DECLARED}
    filed = _read_config(arguments.config) if arguments.config else {}
    if given.keys() & {"steps", "epochs"}:
        filed = {name: value for name, value in filed.items() if name not in ("steps", "epochs")}
    options = Options(**filed | given)
    if not options.model or not options.data:
        raise InputError("Name a model and data, here or in --config: distfuse finetune MODEL DATA")
    if options.steps and options.epochs:
        raise InputError("--steps and --epochs both say how long to train. Give one of them.")
    if read_budget(options.memory) and options.compile == "eager":
        raise InputError("--memory needs the compiler. With --compile eager, use --gradient-checkpointing.")
    if options.precision and options.compile == "eager":
        raise InputError("--precision needs the compiler. Leave out one of it and --compile eager.")
    if options.lora_targets == ["all-linear"]:
        options.lora_targets = None
    if options.lora_targets and options.lora_routers:
        raise InputError("--lora-routers adds to the default targets. With --lora-targets, name the router there.")
    if _path(options.model).is_dir():
        options.model = str(_path(options.model).resolve())
    options.lora_alpha = options.lora_alpha or 2 * options.rank
    return options


def _read_config(path: Path) -> dict[str, Any]:
    import yaml

    try:
        # Nodes keep their lines, and their values as typed: YAML's own rules take 2e-4 for a string.
        document = yaml.compose(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read --config {path}: {error}") from None
    if not isinstance(document, yaml.MappingNode):
        raise InputError(f"{path} holds no options. Write one to a line, as in `learning-rate: 1e-4`.")
    found: dict[str, Any] = {}
    for key, node in document.value:
        name, where = _as_typed(key).lower().lstrip("-").replace("-", "_"), f"{path}, line {key.start_mark.line + 1}"
        if name not in DECLARED:
            raise InputError(f"{where}: there is no option {_as_typed(key)}. `distfuse finetune --help` lists them.")
        if name in found:
            raise InputError(f"{where}: {key.value} appears twice. Keep one.")
        try:
            found[name] = None if node.tag.endswith(":null") else _parse(_as_typed(node), **DECLARED[name])
        except argparse.ArgumentTypeError as error:
            raise InputError(f"{where}: {key.value} {error}.") from None
    return {name: value for name, value in found.items() if value is not None}


def _as_typed(node: Any) -> str:
    """What the command line would have for a YAML value."""
    if node.id == "scalar":
        return node.value
    return ",".join("=".join(map(_as_typed, item)) if node.id == "mapping" else _as_typed(item) for item in node.value)


def _parse(text: str, type: Callable[[str], Any] = str, choices: Any = None, action: str = "", **_: Any) -> Any:
    if not (allowed := TRUTHS if action else choices):
        return type(text)
    if text.lower() not in allowed:
        raise argparse.ArgumentTypeError(f"must be one of {', '.join(allowed)}, not {text!r}")
    return TRUTHS[text.lower()] if action else text.lower()
