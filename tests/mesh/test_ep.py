"""Expert parallelism against one process. Its pairs with other axes are in test_sharding.py too."""

import copy
import json

import pytest
import torch
import transformers

import distfuse
from distfuse.command import main
from tests.mesh.test_sharding import (
    EXPERTS,
    LATENT,
    assert_close,
    assert_same_gradients,
    base_model,
    batch,
    gradients,
    lora_model,
    mesh_of,
    with_lora,
)

pytestmark = pytest.mark.mpi

EP = dict(ep=-1)
ON_EXPERTS = dict(target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
SHARED = dict(first_k_dense_replace=1, n_routed_experts=8, n_shared_experts=1, n_group=1, topk_group=1, v_head_dim=8)
FAMILIES = {
    "gpt_oss": dict(head_dim=8, intermediate_size=32, num_local_experts=4, num_experts_per_tok=2),
    "mixtral": dict(intermediate_size=16, num_local_experts=4, num_experts_per_tok=3),
    "deepseek_v2": LATENT | SHARED | dict(num_experts_per_tok=2, moe_intermediate_size=16),
}


@torch.no_grad()
def choose_among_the_first_four(router):
    """Of eight experts, so that half of the ranks get no token. No tie decides, which eager and jit break apart."""
    router.copy_(router.new_tensor([1, -1, 2, -2, 0, 0, 0, 0])[:, None] * router[0])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.long(but=["gpt_oss"])
def test_experts_of_each_layout_and_their_adapters_keep_their_gradients(family, world):
    """On four ranks, some have a single expert."""
    assert_same_gradients(base_model(family, **FAMILIES[family]).to(world.device), mesh_of(EP))
    assert_same_gradients(lora_model(family, ON_EXPERTS, **FAMILIES[family]), mesh_of(EP))


def test_a_rank_holds_its_experts_only_and_torch_knows_which(world):
    model = lora_model("qwen3_moe", ON_EXPERTS, **EXPERTS)
    want = copy.deepcopy(dict(model.named_parameters()))
    for name, parameter in distfuse.shard(model, mesh_of(EP)).named_parameters():
        assert parameter.to_local().numel() * (world.size if ".experts." in name else 1) == want[name].numel()
        assert world.device.type == "cuda" or torch.equal(parameter.full_tensor(), want[name])


@pytest.mark.parametrize("sizes", [EP, dict(fsdp=-1, ep=2), dict(ep=2, cp=-1)], ids="+".join)
@pytest.mark.long
def test_compiled_experts_take_any_load_even_none_without_compiling_again(sizes):
    mesh, alone = mesh_of(sizes), lora_model("qwen3_moe", ON_EXPERTS, **EXPERTS)
    model = copy.deepcopy(alone)
    for each in (alone, model):
        choose_among_the_first_four(each.base_model.model.model.layers[1].mlp.gate.weight)
    model.gradient_checkpointing_enable()
    distfuse.jit(distfuse.shard(model, mesh), strict=True)
    counts = []
    for step in range(3):
        alone(**batch(step)).loss.backward()
        model(**batch(step, mesh)).loss.backward()
        assert_close(gradients(model), gradients(alone))
        counts.append(distfuse.explain(model).compilations)
    explained = distfuse.explain(model)
    assert (counts, explained.fallbacks) == (counts[:1] * 3, [])
    assert not explained.graph_breaks
    assert any("grouped_matmul" in graph.stages["forward"] for graph in explained.graphs)


@pytest.mark.parametrize("trained", ["adapters", "all"])
@pytest.mark.long
def test_the_head_is_fused_with_its_loss_and_late_logits_are_those_of_the_forward(trained, world):
    mesh, alone = mesh_of(EP), lora_model("qwen3_moe", ON_EXPERTS, **EXPERTS)
    if trained == "all":
        alone = base_model("qwen3_moe", **EXPERTS).to(world.device)
    model = distfuse.jit(distfuse.shard(copy.deepcopy(alone), mesh), strict=True)
    for step in range(2):
        want, outputs = alone(**batch(step, mesh)).logits, model(**batch(step, mesh))
        alone(**batch(step)).loss.backward()
        outputs.loss.backward()
        assert_close(gradients(model), gradients(alone))
        for each in (alone, model):
            torch.optim.SGD(each.parameters(), 0.5).step()
            each.zero_grad()
        assert not [note for note in distfuse.explain(model).declined if "stay apart" in note]
        assert_close(outputs.logits.detach().clone(), want.detach())


def test_ranks_may_have_batches_of_different_sizes(world):
    alone = lora_model("qwen3_moe", **EXPERTS)
    model = distfuse.shard(copy.deepcopy(alone), mesh_of(EP))
    shares = [{name: x[: 1 + rank, : 3 + rank] for name, x in batch(rank).items()} for rank in range(world.size)]
    for share in shares:
        (alone(**share).loss / world.size).backward()
    model(**shares[world.rank]).loss.backward()
    assert_close(gradients(model), gradients(alone))


def test_each_rank_reads_only_its_experts_from_a_file(folder, world):
    base = base_model("qwen3_moe", **EXPERTS)
    base.save_pretrained(folder, save_original_format=False)
    torch.distributed.barrier()
    with torch.device("meta"):
        model = with_lora(transformers.AutoModelForCausalLM.from_config(base.config))
    distfuse.shard(model, mesh_of(EP), weights=folder)
    assert_close(model(**batch(0)).loss, base.to(world.device)(**batch(0)).loss)


def test_what_ep_cannot_do_is_refused():
    with pytest.raises(ValueError, match=r"routed experts .* has none"):
        distfuse.shard(lora_model(), mesh_of(EP))
    with pytest.raises(ValueError, match=r"does not divide the 3 experts .* can be 1, 3"):
        distfuse.shard(lora_model("qwen3_moe", **EXPERTS | dict(num_experts=3)), mesh_of(EP))
    model = distfuse.shard(lora_model("qwen3_moe", ON_EXPERTS, **EXPERTS), mesh_of(EP))
    with pytest.raises(RuntimeError, match="cannot be merged"):
        model.merge_adapter()
    with pytest.raises(ValueError, match="use activation checkpointing"):
        distfuse.jit(model, memory="1GiB")


@pytest.mark.long
def test_the_profile_shows_each_ranks_share_of_the_experts_load(folder, world, capsys):
    model = lora_model("qwen3_moe", ON_EXPERTS, num_hidden_layers=1, **EXPERTS)
    model.base_model.model.model.layers[0].mlp.gate.weight.zero_()
    chosen = model.base_model.model.model.layers[0].mlp.gate(torch.ones(1, 32, device=world.device))[2][0].tolist()
    distfuse.shard(model, mesh_of(EP))
    with distfuse.profile(folder):
        model(**batch(0)).loss.backward()
    torch.distributed.barrier()
    main(["report", str(folder), "--json"])
    want = [32 * world.size * sum(n * world.size // 8 == rank for n in chosen) for rank in range(world.size)]
    assert [rank["expert_rows"] for rank in json.loads(capsys.readouterr().out)["ranks"]] == want
    main(["report", str(folder)])
    assert "of expert load" in capsys.readouterr().out


@pytest.mark.long
def test_a_routers_balancing_loss_is_each_ranks_own(world):
    alone = lora_model("qwen3_moe", **EXPERTS, output_router_logits=True, router_aux_loss_coef=1.0)
    model = distfuse.jit(distfuse.shard(copy.deepcopy(alone), mesh_of(EP)), strict=True)
    for rank in range(world.size):
        (alone(**batch(rank)).loss / world.size).backward()
    model(**batch(world.rank)).loss.backward()
    assert_close(gradients(model), gradients(alone))
