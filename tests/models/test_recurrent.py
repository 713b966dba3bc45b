"""Hybrids and other models with recurrent layers take the same few graphs at any length."""

import sys

import pytest
import torch

import distfuse

HYBRID = {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "use_cache": False, "head_dim": 16}
HYBRID |= {
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
DENSE = {"mlp_only_layers": [0, 1, 2], "num_experts": 0}
LINEAR = HYBRID | {"num_hidden_layers": 2, "layer_types": ["linear_attention"] * 2}
MAMBA = {"num_hidden_layers": 2, "state_size": 4, "use_cache": False}
LIGHTNING = {"num_hidden_layers": 1, "layer_types": ["linear_attention"], "block_size": 4, "use_cache": False}
GRIFFIN = {"num_hidden_layers": 2, "use_cache": False}


def hybrid(zoo, settings=HYBRID, **lora):
    """Its states fade slowly, so that a token that is read in error shows."""
    model = zoo.build("qwen3_5_text", settings=settings, **{"target_modules": ["in_proj_qkv", "in_proj_a"]} | lora)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            torch.nn.init.constant_(parameter, -4)
    return model


def lowered(zoo, model):
    return "".join(graph.stages["lowered"] for graph in zoo.graphs(model, "Layer"))


@pytest.mark.parametrize(
    ("family", "settings"), [("qwen3_5_text", HYBRID), ("qwen3_next", HYBRID | DENSE), ("olmo_hybrid", HYBRID)]
)
@pytest.mark.long
def test_new_lengths_of_a_hybrid_compile_nothing(zoo, family, settings):
    compiled, eager = zoo.pair(zoo.build(family, settings=settings))
    counts = []
    for length in (40, 70, 130, 200):
        zoo.agree(compiled, eager, zoo.batch(length=length, padding=None))
        counts.append(distfuse.explain(compiled).compilations)
    assert counts[1] == counts[3] and " = delta_rule(" in lowered(zoo, compiled)
    zoo.assert_whole(compiled)


@pytest.mark.parametrize("trained", ["adapters", "all"])
@pytest.mark.long
def test_a_hybrid_skips_padding_and_keeps_its_rows_apart(zoo, trained):
    compiled, eager = zoo.pair(hybrid(zoo).requires_grad_() if trained == "all" else hybrid(zoo))
    counts = []
    for length in (70, 150):
        inputs = zoo.batch(rows=3, length=length, padding="left")
        inputs["input_ids"][2, :40] = inputs["input_ids"][1, :40]
        inputs["attention_mask"][1:, 41:], inputs["labels"][1:, 41:], inputs["labels"][0, 9:] = 0, -100, -100
        zoo.agree(compiled, eager, inputs)
        counts.append(len(zoo.graphs(compiled, "Layer")))
    explained = distfuse.explain(compiled)
    assert counts == [2, 2] and explained.tokens_computed == 2 * 96
    assert [reason for reason in explained.declined if "a recurrence needs" not in reason] == []
    assert " = delta_rule(" in lowered(zoo, compiled) and " = causal_convolution(" in lowered(zoo, compiled)
    zoo.assert_whole(compiled)


def test_the_delta_rule_and_the_convolution_become_library_ops(zoo):
    compiled, eager = zoo.pair(hybrid(zoo, LINEAR))
    zoo.agree(compiled, eager, zoo.batch(length=40, padding="left"))
    assert " = delta_rule(" in lowered(zoo, compiled) and " = causal_convolution(" in lowered(zoo, compiled)
    zoo.assert_whole(compiled)


@pytest.mark.long
def test_marked_sequences_do_not_reach_each_other(zoo):
    compiled, eager = zoo.pair(hybrid(zoo, LINEAR))
    ids, lengths = zoo.batch(rows=1, length=50)["input_ids"], torch.tensor([2, 35, 13], device=zoo.device)
    marks = {"seq_idx": lengths.repeat_interleave(lengths)[None].int()}
    marks["cu_seq_lens_q"] = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    apart = torch.cat([eager(input_ids=part).logits for part in ids.split(lengths.tolist(), 1)], 1)
    torch.testing.assert_close(compiled(input_ids=ids, **marks).logits.clone(), apart, rtol=1e-4, atol=1e-4)


@pytest.mark.long
def test_a_hybrid_trains_with_its_cache_and_generates(zoo):
    compiled, eager = zoo.pair(hybrid(zoo, HYBRID | {"use_cache": True}))
    inputs = zoo.batch(length=40, padding="left")
    zoo.agree(compiled, eager, inputs)
    assert len(zoo.graphs(compiled, "Layer")) == 2
    del inputs["labels"]
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    got, expected = (model.eval().generate(**inputs, **options) for model in (compiled, eager))
    torch.testing.assert_close(got.logits, expected.logits, rtol=1e-4, atol=1e-4)


@pytest.mark.long
def test_a_function_that_only_has_the_name_runs_as_written(zoo, monkeypatch):
    def causal_conv1d_fn(hidden_states, weight, bias=None, activation=None, **kwargs):
        return hidden_states * weight[:, -1:]

    model = hybrid(zoo, LINEAR)
    home = sys.modules[type(model.get_base_model()).__module__]
    causal_conv1d_fn.__module__ = home.__name__
    monkeypatch.setattr(home, "causal_conv1d_fn", causal_conv1d_fn)
    compiled, eager = zoo.pair(model)
    with pytest.warns(distfuse.FallbackWarning, match="causal_conv1d_fn gives other results"):
        zoo.agree(compiled, eager, zoo.batch())
    assert " = causal_convolution(" not in lowered(zoo, compiled)


@pytest.mark.long
def test_torchs_own_compiler_still_sees_the_functions_themselves(zoo):
    home, seen = sys.modules[type(distfuse.jit(hybrid(zoo, LINEAR)).get_base_model()).__module__], []
    convolve = torch.compile(lambda x, w: home.causal_conv1d_fn(x, w), backend=lambda g, _: seen.append(g.code) or g)
    convolve(torch.ones(1, 2, 5), torch.ones(2, 3))
    assert "conv1d" in seen[0] and "distfuse" not in seen[0]


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "settings", "adapted", "blocks", "loop"),
    [
        ("mamba", MAMBA, ["in_proj", "x_proj"], "Block", "mamba_selective_scan"),
        ("recurrent_gemma", GRIFFIN, ["linear_x"], "Layer", "_rnn_scan"),
        ("minimax", LIGHTNING, ["qkv_proj"], "Layer", "loop_in_forward"),
    ],
    ids=["a function", "a method", "lines of a method"],
)
def test_a_scan_is_one_call_at_any_length(zoo, family, settings, adapted, blocks, loop):
    compiled, eager = zoo.pair(zoo.build(family, "eager", settings=settings, target_modules=adapted))
    counts = []
    for length in (9, 12, 17, 70):
        zoo.agree(compiled, eager, zoo.batch(length=length, padding=None))
        counts.append(len(zoo.graphs(compiled, blocks)))
    assert counts == [1, 2, 2, 2]
    names = {fallback.name.split(".")[1] for fallback in distfuse.explain(compiled).fallbacks}
    assert names == {loop, f"{loop}_backward"}
