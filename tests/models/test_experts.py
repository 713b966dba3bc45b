"""Mixtures of experts, with adapters on their stacked weights or as older code that loops over them."""

import copy
import json
import re
import sys

import peft
import pytest
import torch
import transformers

import distfuse

OWN_CODE = """
import torch
import transformers
from torch import nn
from transformers.models.llama.modeling_llama import LlamaMLP


class LoopConfig(transformers.LlamaConfig):
    model_type = "loop"


class Mixture(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.router = nn.Parameter(torch.randn(config.hidden_size, 6))
        self.experts = nn.ModuleList(LlamaMLP(config) for _ in range(6))

    def forward(self, hidden):
        tokens = hidden.flatten(0, 1)
        shares, chosen = (tokens @ self.router).softmax(-1).topk(2)
        out = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == number)
            if len(rows):
                out.index_add_(0, rows, expert(tokens[rows]) * shares[rows, slots, None])
        return out.view_as(hidden)


class LoopModel(transformers.LlamaForCausalLM):
    config_class = LoopConfig

    def __init__(self, config):
        super().__init__(config)
        for layer in self.model.layers:
            layer.mlp = Mixture(config)
"""


def assert_adapters_reach_the_tokens(block, experts):
    """Two products with the weights and four with the adapters, each way; and no product that makes a stack."""
    graph = block.stages["lowered"]
    assert graph.count("= grouped_matmul(") == 12 and graph.count("= grouped_outer(") == 4
    assert not re.search(rf"= matmul\(.*\[{experts}, \d+, \d+\]", graph) and "aten.topk" not in graph


@pytest.mark.parametrize(
    ("family", "experts"), [("deepseek_v2", 8), ("deepseek_v3", 8), ("mixtral", 4), ("qwen3_moe", 8)]
)
@pytest.mark.long(but=["deepseek_v2-8"])
def test_experts_train_in_one_graph_even_with_no_tokens(zoo, family, experts):
    compiled, eager = zoo.pair(zoo.build(family, "eager"))
    zoo.agree(compiled, eager, zoo.batch())
    alike = zoo.batch()
    alike["input_ids"].fill_(5)  # All tokens are then routed alike.
    zoo.agree(compiled, eager, alike)
    blocks = zoo.graphs(compiled, "Layer")
    assert len(blocks) == (2 if "deepseek" in family else 1)  # Its first block has no experts.
    assert_adapters_reach_the_tokens(blocks[-1], experts)
    zoo.assert_whole(compiled)


@pytest.mark.long
def test_experts_train_in_bfloat16_with_changing_lengths(zoo):
    # All experts are chosen, so that rounding cannot change the choice.
    settings = {"num_experts_per_tok": 8, "topk_group": 4, "first_k_dense_replace": 0, "num_hidden_layers": 1}
    compiled, eager = zoo.pair(zoo.build("deepseek_v2", "eager", torch.bfloat16, settings))
    for length in (12, 9, 15):
        with torch.autocast(zoo.device, torch.bfloat16):
            zoo.agree(compiled, eager, zoo.batch(length=length), tolerance=3e-2)
    assert len(zoo.graphs(compiled, "Layer")) == 2
    assert_adapters_reach_the_tokens(zoo.graphs(compiled, "Layer")[-1], 8)
    zoo.assert_whole(compiled)


def test_all_weights_train_with_the_routers_own_loss_under_checkpointing(zoo):
    model = zoo.build("mixtral", settings={"output_router_logits": True, "router_aux_loss_coef": 0.5})
    model = model.unload().requires_grad_()
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    compiled, eager = zoo.pair(model)
    zoo.agree(compiled, eager, zoo.batch())
    assert len(zoo.graphs(compiled, "Layer")) == 1
    zoo.assert_whole(compiled)


@pytest.mark.long
def test_a_peft_release_that_gives_no_factors_has_its_adapters_reach_the_tokens(zoo, monkeypatch):
    compiled, eager = zoo.pair(zoo.build("mixtral"))
    expected = zoo.step(eager, zoo.batch())
    monkeypatch.delattr(peft.tuners.lora.layer.ParamWrapper, "get_delta_factors", raising=False)
    torch.testing.assert_close(zoo.step(compiled, zoo.batch()), expected, rtol=1e-3, atol=1e-5)
    assert_adapters_reach_the_tokens(zoo.graphs(compiled, "Layer")[0], 4)


@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
@pytest.mark.filterwarnings("ignore:distfuse")
@pytest.mark.long
def test_transformers_other_ways_to_run_experts_train(zoo, implementation):
    model = zoo.build("mixtral", settings={"experts_implementation": implementation, "num_hidden_layers": 1})
    eager, compiled = copy.deepcopy(model), distfuse.jit(model)
    for seed in range(3):
        zoo.agree(compiled, eager, zoo.batch(seed=seed))
    assert "grouped_matmul" not in str([graph.stages for graph in distfuse.explain(compiled).graphs])
    assert all(isinstance(parameter, torch.nn.Parameter) for parameter in compiled.parameters())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_block_of_experts_never_waits_for_the_gpu(zoo, dtype):
    model = distfuse.jit(zoo.build("mixtral", dtype=dtype, settings={"hidden_size": 128, "intermediate_size": 128}))
    block = model.get_base_model().model.layers[0]
    hidden, angles = (torch.randn(2, 12, size, dtype=dtype, device="cuda") for size in (128, 8))
    for mode in [0] * 5 + [2]:  # Compiling and capturing may wait.
        torch.cuda.set_sync_debug_mode(mode)
        try:
            block(hidden, position_embeddings=(angles, angles)).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode(0)
    zoo.assert_whole(model)


@pytest.mark.long
def test_remote_code_that_loops_over_experts_trains_and_soon_compiles_nothing(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    classes = {"AutoConfig": "own.LoopConfig", "AutoModelForCausalLM": "own.LoopModel"}
    settings = zoo.build("llama").config.to_dict() | {"model_type": "loop", "auto_map": classes, "num_hidden_layers": 2}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    (tmp_path / "own.py").write_text(OWN_CODE)
    config = transformers.AutoConfig.from_pretrained(tmp_path, trust_remote_code=True)
    base = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=True)
    model = zoo.randomise_adapters(peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear")))
    eager, compiled = copy.deepcopy(model.to(zoo.device)), distfuse.jit(model)
    with pytest.warns(UserWarning, match="own.py.*torch.where"):  # The loop itself runs eagerly.
        zoo.agree(compiled, eager, zoo.batch(length=4, padding=None))
    counts = []
    for seed in range(24):
        zoo.agree(compiled, eager, zoo.batch(length=4, seed=seed, padding=None))
        counts.append(distfuse.explain(compiled).compilations)
    assert counts[8] == counts[-1] <= 12
    assert any("= attention(" in graph.stages["lowered"] for graph in distfuse.explain(compiled).graphs)
