import argparse
from pathlib import Path

import pytest

from distfuse.hf.finetune import options
from distfuse.hf.finetune.errors import InputError


@pytest.fixture
def parse(tmp_path):
    def run(line, config=None):
        options.declare(parser := argparse.ArgumentParser())
        (tmp_path / "job.yaml").write_text(config or "", encoding="utf-8-sig")
        return options.resolve(parser.parse_args(line.split() + ["--config", f"{tmp_path}/job.yaml"] * bool(config)))

    return run


def test_a_file_gives_what_the_command_line_does(parse):
    config = """
    model: m
    data: 2024
    learning-rate: 1e-4
    Lora_Targets: [v_proj, q_proj]
    mesh: {fsdp: -1, tp: 2}
    columns:
      prompt: Question
    merge: yes
    dry-run: false
    eval-data:
    epochs: 1.5
    """
    line = "m --learning-rate 1e-4 2024 --lora-targets q_proj,v_proj --mesh fsdp=-1,tp=2 --columns prompt=question"
    assert parse("", config) == parse(f"{line} --merge --epochs 1.5")
    changed = parse("other --steps 3 --rank 4", config)
    assert (changed.model, changed.steps, changed.epochs, changed.lora_alpha) == ("other", 3, None, 8)


@pytest.mark.parametrize(
    ("line", "config", "cause"),
    [
        ("m", None, "MODEL DATA"),
        ("m d --steps 1 --epochs 1", None, "Give one"),
        ("m d", "rank: 4\nlearning_rat: 1", "line 2: there is no option learning_rat"),
        ("m d", "rank: 4\nrank: 8", "line 2: rank appears twice"),
        ("m d", "rank: 0", "line 1: rank must be a whole number"),
        ("m d", "warmup: 1.5", "a number of steps, or a fraction"),
        ("m d", "merge: maybe", "must be one of true"),
        ("m d", "columns: {question: prompt}", "question is none of"),
        ("m d", "- rank", "holds no options"),
        ("m d", "rank: [", "Cannot read --config"),
    ],
)
def test_a_wrong_option_is_named(parse, line, config, cause):
    with pytest.raises(InputError, match=cause):
        parse(line, config)


def test_every_option_is_in_the_docs():
    page = (Path(__file__).parents[2] / "docs/finetune.md").read_text()
    flags = [options.flag(name) for name in options.DECLARED if name not in options.POSITIONAL]
    assert [flag for flag in flags if f"`{flag}`" not in page] == []
