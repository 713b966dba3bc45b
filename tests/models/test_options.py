"""PEFT's options, and what people do with a model between compiled steps."""

import copy

import peft
import pytest
import torch

import distfuse
from tests.support import FEW_ADAPTERS

TWO_LAYERS = {"num_hidden_layers": 2}
OPTIONS = {
    "rslora and ranks": {
        "use_rslora": True,
        "rank_pattern": {"layers.1.mlp.up_proj": 6},
        "alpha_pattern": {"v_proj": 3},
    },
    "dora": {"use_dora": True, "target_modules": ["q_proj", "v_proj", "down_proj"]},
    "biases": {"bias": "all", "lora_bias": True, "settings": TWO_LAYERS | {"attention_bias": True, "mlp_bias": True}},
    "modules to save": {"modules_to_save": ["lm_head", "embed_tokens", "norm"]},
    "head and embedding": {"target_modules": ["q_proj", "lm_head", "embed_tokens"]},
}


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.long(but=["dora", "modules to save"])
def test_an_option_trains_with_head_and_loss_compiled(zoo, option):
    compiled, eager = zoo.pair(zoo.build("llama", **{"settings": TWO_LAYERS} | OPTIONS[option]))
    zoo.agree(compiled, eager, zoo.batch())
    (loss,) = zoo.graphs(compiled, "ForCausalLM")
    assert any("linear_cross_entropy(" in text for text in loss.stages.values())
    zoo.assert_whole(compiled)


def test_logits_of_an_adapted_head_are_right_and_differentiable_when_read(zoo):
    def own_loss(model):
        output = model(**zoo.batch())
        loss = output.loss + output.logits.square().mean()
        return loss, torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])

    compiled, eager = zoo.pair(zoo.build("llama", target_modules=["q_proj", "lm_head"]))
    torch.testing.assert_close(own_loss(compiled), own_loss(eager), rtol=1e-3, atol=1e-5)


def test_dropout_follows_the_seed_and_has_the_gradient_of_its_own_mask(zoo):
    model, inputs = distfuse.jit(zoo.build("llama", lora_dropout=0.3), strict=True), zoo.batch()

    def seeded(seed):
        torch.manual_seed(seed)
        return zoo.step(model, inputs)

    def shifted_loss(shift):
        torch.nn.utils.vector_to_parameters(start + shift, trained)
        return seeded(0)[0]

    loss, gradient = seeded(0)
    assert seeded(0)[0] == loss != seeded(1)[0]
    trained = [p for p in model.parameters() if p.requires_grad]
    start, shift = torch.nn.utils.parameters_to_vector(trained).detach(), 0.005 * gradient / gradient.norm()
    slope = (shifted_loss(shift) - shifted_loss(-shift)) / 0.01
    torch.testing.assert_close(slope, gradient.norm(), rtol=5e-3, atol=0)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.long
def test_adapters_can_be_switched_combined_and_disabled(zoo, family):
    model = zoo.build(family, **FEW_ADAPTERS if family == "llama" else {})
    other = copy.deepcopy(model.peft_config["default"])
    other.r = 2
    model.add_adapter("other", other)
    compiled, eager = zoo.pair(zoo.randomise_adapters(model))
    inputs, losses = zoo.batch(), set()
    for adapters in ("default", "other", ["default", "other"], "default"):
        for each in (compiled, eager):
            each.base_model.set_adapter(adapters)
        zoo.agree(compiled, eager, inputs)
        losses.add(compiled(**inputs).loss.item())
    with compiled.disable_adapter(), eager.disable_adapter(), torch.no_grad():
        torch.testing.assert_close(loss := compiled(**inputs).loss, eager(**inputs).loss)
    assert len(losses | {loss.item()}) == 4
    zoo.agree(compiled, eager, inputs)
    zoo.assert_whole(compiled)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.long
def test_a_trained_model_can_be_copied_cast_saved_and_merged(zoo, family, tmp_path):
    compiled, eager = zoo.pair(zoo.build(family))
    inputs = zoo.batch()
    zoo.agree(compiled, eager, inputs)
    twin, eager_twin = copy.deepcopy(compiled), copy.deepcopy(eager)
    with torch.no_grad():
        for parameter in (*twin.parameters(), *eager_twin.parameters()):
            parameter.mul_(1.5)
    zoo.agree(twin, eager_twin, inputs)
    zoo.agree(compiled.to(torch.float64).to(torch.float32), eager, inputs)
    twin.load_state_dict(compiled.state_dict())
    zoo.agree(twin, eager, inputs)

    compiled.save_pretrained(tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(zoo.build(family).unload(), tmp_path / "adapter", is_trainable=True)
    zoo.agree(compiled, loaded, inputs)

    merged, expected = compiled.merge_and_unload(), eager(**inputs).loss
    torch.testing.assert_close(merged(**inputs).loss, expected)
    merged.save_pretrained(tmp_path / "merged")
    torch.testing.assert_close(
        type(merged).from_pretrained(tmp_path / "merged").to(zoo.device)(**inputs).loss, expected
    )


@pytest.mark.long
def test_hooks_added_after_compiling_are_called_until_removed(zoo):
    compiled, eager = zoo.pair(zoo.build("llama", **FEW_ADAPTERS))
    inputs = zoo.batch()
    before = zoo.step(compiled, inputs)[0]
    layers = [model.get_base_model().model.layers for model in (compiled, eager)]
    handles = [each[1].mlp.register_forward_hook(lambda _module, _args, out: out * 3) for each in layers]
    handles += [each[2].register_forward_pre_hook(lambda _module, args: (args[0] + 1, *args[1:])) for each in layers]
    zoo.agree(compiled, eager, inputs)
    assert zoo.step(compiled, inputs)[0] != before
    for handle in handles:
        handle.remove()
    assert zoo.step(compiled, inputs)[0] == before


@pytest.mark.long
def test_hidden_states_and_attentions_are_returned_without_a_graph_for_each_block(zoo):
    compiled, eager = zoo.pair(zoo.build("llama", "eager", **FEW_ADAPTERS))
    for name in ("hidden_states", "attentions"):
        got, expected = (model(**zoo.batch(), **{f"output_{name}": True})[name] for model in (compiled, eager))
        torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    zoo.agree(compiled, eager, zoo.batch())
    assert len(zoo.graphs(compiled, "Layer")) <= 3
    zoo.assert_whole(compiled)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.long
def test_gradient_checkpointing_keeps_the_blocks_compiled(zoo, reentrant):
    model = zoo.build("llama")
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    compiled, eager = zoo.pair(model)
    zoo.agree(compiled, eager, zoo.batch())
    assert 1 <= len(zoo.graphs(compiled, "Layer")) <= 2
    zoo.assert_whole(compiled)
