import importlib.util
from pathlib import Path

import pytest
from accelerate.commands.config.config_args import load_config_from_file

from distfuse.hf.accelerate_config import Refusal, read_file, take_from_environment

CONFIGS = Path(__file__).parents[2] / "launch/accelerate"
FSDP2 = "distributed_type: FSDP\nnum_processes: 4\nfsdp_config:\n  fsdp_version: 2\n"


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "config.yaml").write_text(text, encoding)
        return read_file(tmp_path / "config.yaml")

    return read


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("one_gpu", (1, None, "bf16", None)),
        ("data_parallel", (2, "cuda", "bf16", None)),
        ("fsdp2", (2, None, "bf16", dict(fsdp=-1))),
        ("tensor_parallel", (2, None, "bf16", dict(dp=1, fsdp=1, tp=2))),
        ("cpu", (2, "cpu", None, None)),
    ],
)
def test_accelerate_and_distfuse_both_read_the_shipped_configs(name, expected):
    settings = read_file(CONFIGS / f"{name}.yaml")
    assert (settings.processes, settings.device, settings.precision, settings.mesh) == expected
    assert load_config_from_file(str(CONFIGS / f"{name}.yaml")).num_processes == settings.processes


def test_cp_and_ep_are_axes_of_the_mesh(read):
    assert read(FSDP2 + "parallelism_config: {parallelism_config_cp_size: 2, ep_size: 2}").mesh == dict(ep=2, cp=2)


def test_what_accelerate_writes_by_default_is_honoured(tmp_path):
    from accelerate.utils import write_basic_config

    write_basic_config("bf16", str(tmp_path / "config.json"))
    assert read_file(tmp_path / "config.json").variables["ACCELERATE_MIXED_PRECISION"] == "bf16"


def test_each_config_that_trl_ships_runs_or_is_refused_for_what_distfuse_lacks():
    if (trl := importlib.util.find_spec("trl")) is None:
        pytest.skip("needs trl")
    folder = Path(trl.origin).with_name("accelerate_configs")
    runs = {"single_gpu": (1, None), "multi_gpu": (8, None), "fsdp2": (8, dict(fsdp=-1))}
    for name, expected in runs.items():
        settings = read_file(folder / f"{name}.yaml")
        assert (settings.processes, settings.mesh) == expected
    for path in (path for path in folder.glob("*.yaml") if path.stem not in runs):
        with pytest.raises(Refusal, match="fsdp_version: 1" if path.stem == "fsdp1" else "DEEPSPEED.*FSDP"):
            read_file(path)


@pytest.mark.parametrize("written", ['["2", "3"]', "[2, 3]", "2,3", "'2, 3'", "\"['2','3']\"", "\n- '2'\n- 3"])
def test_a_list_is_read_however_it_is_written(read, written):
    settings = read(f"{FSDP2}gpu_ids: {written}\nfsdp_transformer_layer_cls_to_wrap: {written}")
    assert (settings.variables, settings.blocks) == ({"CUDA_VISIBLE_DEVICES": "2,3"}, ("2", "3"))


@pytest.mark.parametrize(
    "line",
    [
        "ipex_config: {ipex: false}",
        "ipex_config: {ipex: false, use_xpu: false}",
        "fp16: false",
        "fp8_config: {backend: TE}",
        "tpu_name: a\ntpu_zone: b\ncommand_file: c",
        "gpu_ids: [all]",
    ],
)
def test_what_is_switched_off_has_no_effect(read, line):
    assert read(FSDP2 + line) == read(FSDP2)


def test_the_old_switch_for_fp16_counts_unless_the_precision_is_given(read):
    assert [read(FSDP2 + "fp16: true\n" + more).precision for more in ("", "mixed_precision: bf16")] == ["fp16", "bf16"]


def test_the_prefetching_of_fsdp1_has_no_effect_under_either_name(read):
    for name in ("fsdp_backward_prefetch", "fsdp_backward_prefetch_policy"):
        assert read(f"{FSDP2}  {name}: BACKWARD_PRE") == read(FSDP2)


def test_a_count_of_minus_one_is_left_to_the_launcher(read):
    assert read("distributed_type: MULTI_GPU\nnum_processes: -1\n").processes is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_bare_no_and_byte_order_marks_are_understood(read, encoding):
    settings = read("distributed_type: NO\r\nmixed_precision: no\r\ngpu_ids: 0\r\n", encoding)
    assert (settings.processes, settings.precision, settings.variables) == (1, None, {"CUDA_VISIBLE_DEVICES": "0"})


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 3}", "DEEPSPEED.*\n.*deepspeed_config"),
        ("distributed_type: FSDP", "fsdp_version: 1"),
        (FSDP2 + "  fsdp_offload_params: true", "fsdp_offload_params"),
        (FSDP2 + "  state_dict_type: SHARDED_STATE_DICT", "fsdp_state_dict_type"),
        (FSDP2 + "parallelism_config: {parallelism_config_sp_size: 2}", "sp_size.*use parallelism_config_cp_size"),
        (FSDP2 + "parallelism_config: {parallelism_config_tp_size: 2}", "multiply to 2, but num_processes is 4"),
        (FSDP2 + "mixed_precision: fp8", "mixed_precision: fp8"),
        (FSDP2 + "mixed_precission: bf16", "mixed_precission"),
        (FSDP2 + "dynamo_config: {dynamo_backend: INDUCTOR}", "dynamo_backend"),
        ("distributed_type: MULTI_GPU\nfsdp_config: {fsdp_version: 2}", "needs distributed_type: FSDP"),
        ("distributed_type: MULTI_GPU\nnum_processes: two", "num_processes: two"),
        ("distributed_type: MULTI_CPU\nipex_config: {ipex: true}", "ipex: True. Set it to false"),
        ("- a list", "no accelerate config"),
        ("a: [", "Cannot read"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(read, text, named):
    with pytest.raises(Refusal, match=named):
        read(text)


def test_accelerates_own_sharding_is_taken_out_of_the_environment():
    env = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2", "FSDP_RESHARD_AFTER_FORWARD": "false", "HOME": "/"}
    env |= {"ACCELERATE_USE_PARALLELISM_CONFIG": "true", "PARALLELISM_CONFIG_TP_SIZE": "2"}
    settings = take_from_environment(env)
    assert (settings.mesh, settings.reshard, env) == (dict(tp=2), False, {"HOME": "/"})
    with pytest.raises(Refusal, match="DEEPSPEED"):
        take_from_environment({"ACCELERATE_USE_DEEPSPEED": "true"})
