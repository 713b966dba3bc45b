"""A transformers model with adapters is compiled in place, whole, and trains as it does eagerly."""

import copy
import functools
import inspect
import io
import types

import pytest
import torch
import transformers

import distfuse
from tests.support import DEVICE, FEW_ADAPTERS, blocks_asking_dynamo, data, distance, llama, tokens, train_step

FUSABLE = {
    "aten::silu",
    "aten::silu_backward",
    "aten::rsqrt",
    "aten::_log_softmax",
    "aten::linear",
    "aten::nll_loss_forward",
}


def pair(**options):
    eager = llama(**options)
    return eager, distfuse.jit(copy.deepcopy(eager), strict=True)


def assert_same_step(models, batch):
    (want_loss, want), (loss, got) = (train_step(model, batch) for model in models)
    torch.testing.assert_close(loss, want_loss, rtol=1e-4, atol=1e-4)
    assert distance(got, want) < 1e-4


@pytest.mark.parametrize("checkpointing", [None, "reentrant", "non-reentrant"])
@pytest.mark.long(but=["None"])
def test_no_layer_runs_eagerly_and_all_blocks_share_one_graph(checkpointing, kernels):
    models = pair()
    for model in models if checkpointing else ():
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    assert_same_step(models, tokens())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train_step(models[0], tokens())
    assert {event.name for event in profile.events()} >= FUSABLE
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train_step(models[1], tokens())
    assert not FUSABLE & {event.name for event in profile.events()}
    explanation = distfuse.explain(models[1])
    regions = [graph.region for graph in explanation.graphs]
    assert regions == ["LlamaDecoderLayer", "LlamaForCausalLM"] and not explanation.fallbacks


@pytest.mark.parametrize(
    ("dtype", "autocast", "lora"),
    [
        (torch.bfloat16, torch.bfloat16, True),
        (torch.bfloat16, None, True),
        (torch.float32, torch.float16, True),
        (torch.bfloat16, None, False),
    ],
    ids=str,
)
@pytest.mark.long(but=["torch.bfloat16-torch.bfloat16-True"])
def test_half_precision_gradients_are_about_as_close_to_float32_as_eagers(dtype, autocast, lora, kernels):
    models, batch = pair(dtype=dtype, lora=lora, layers=2), tokens(2, 40, padded=True)
    truth = train_step(copy.deepcopy(models[0]).float(), batch)[1]
    eager, compiled = (distance(train_step(model, batch, autocast)[1], truth) for model in models)
    assert compiled < 1.5 * eager


@pytest.mark.long
def test_new_sizes_compile_nothing_once_each_has_changed():
    models = pair(layers=2)
    for shape in [(2, 12), (3, 12), (3, 17)]:
        assert_same_step(models, tokens(*shape, padded=True))
    before = distfuse.explain(models[1]).compilations
    for shape in [(4, 4), (2, 64), (5, 131)]:
        assert_same_step(models, tokens(*shape, padded=True))
    assert distfuse.explain(models[1]).compilations == before


@pytest.mark.parametrize("masked_at_first", [False, True])
@pytest.mark.long
def test_a_mask_that_comes_after_the_sizes_have_changed_adds_one_graph_to_each_region(masked_at_first):
    models = pair(layers=2, **FEW_ADAPTERS)
    for batch in [tokens(2, 12, padded=masked_at_first), tokens(3, 17)]:
        assert_same_step(models, batch)
    before = distfuse.explain(models[1]).compilations
    for shape in [(2, 12), (3, 12), (3, 15), (5, 5)]:
        assert_same_step(models, tokens(*shape, padded=True))
    assert distfuse.explain(models[1]).compilations == before + 2  # The block and the step.


def test_changes_between_steps_are_seen():
    def halve(_module, _inputs, output):
        return output / 2

    def transpose(weight):
        weight.data = weight.data.t()

    def last(model):
        return model.base_model.model.model.layers[-1]

    changes = [
        lambda model: last(model).mlp.act_fn.register_forward_hook(halve),
        lambda model: last(model).self_attn.k_proj.scaling.update(default=5.0),
        lambda model: last(model).self_attn.k_proj.base_layer.weight.data.mul_(2),
        lambda model: last(model).self_attn.o_proj.lora_A.default.weight.requires_grad_(False),
        lambda model: transpose(last(model).self_attn.o_proj.base_layer.weight),
        lambda model: setattr(last(model).input_layernorm, "variance_epsilon", 0.5),
    ]
    trained = pair(target_modules=["k_proj", "o_proj"])
    for change in changes:
        models = copy.deepcopy(trained)  # Copies share their graphs.
        for _ in range(2):
            assert_same_step(models, tokens())
        for model in models:
            change(model)
        assert_same_step(models, tokens())


def test_a_hook_for_all_modules_that_comes_late_still_runs():
    model, seen = distfuse.jit(llama(layers=2, **FEW_ADAPTERS)), []
    for _ in range(2):
        train_step(model, tokens())
    hook = torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(type(module).__name__))
    with hook, pytest.warns(distfuse.FallbackWarning, match="hook for all modules"):
        train_step(model, tokens())
    assert seen.count("LlamaMLP") == 2


@pytest.mark.parametrize("use_cache", [False, True])
def test_all_blocks_but_one_skip_their_guards_until_something_of_theirs_changes(monkeypatch, use_cache):
    guarded = blocks_asking_dynamo(monkeypatch)
    models = pair(layers=4, target_modules=["up_proj"])
    layers = list(models[1].base_model.model.model.layers)

    def guarded_in_a_step():
        guarded.clear()
        assert_same_step(models, tokens() | {"use_cache": use_cache})
        return list(map(layers.index, guarded))

    assert [guarded_in_a_step() for _ in range(3)] == [[0, 1, 2, 3], [0, 1, 2, 3, 3], [3]]
    for model in models:
        model.base_model.model.model.layers[3].mlp.up_proj.scaling["default"] = 0.5
    assert guarded_in_a_step() == [0, 1, 2, 3]


@torch.no_grad()
def test_blocks_that_get_new_numbers_fill_their_new_places_in_a_cache():
    def keys(model):
        blocks = model.model.layers
        blocks[0], blocks[1] = blocks[1], blocks[0]
        for number, block in enumerate(blocks):
            block.self_attn.layer_idx = number
        cache = model.model(tokens()["input_ids"], use_cache=True).past_key_values
        return [layer.keys for layer in cache.layers]

    torch.testing.assert_close(*map(keys, pair(layers=2, lora=False)), rtol=1e-4, atol=1e-4)


def test_torch_func_runs_a_compiled_model_eagerly_and_says_so():
    def gradients(model):
        trained = {name: x.detach() for name, x in model.named_parameters() if x.requires_grad}
        return torch.func.grad(lambda values: torch.func.functional_call(model, values, (), tokens()).loss)(trained)

    compiled = distfuse.jit(llama(layers=2, **FEW_ADAPTERS))
    with pytest.warns(distfuse.FallbackWarning, match=r"torch\.func"):
        got = gradients(compiled)
    torch.testing.assert_close(got, gradients(llama(layers=2, **FEW_ADAPTERS)), rtol=1e-4, atol=1e-4)
    train_step(compiled, tokens())
    assert "LlamaDecoderLayer" in {fusion.region for fusion in distfuse.explain(compiled).fusions}


@pytest.mark.filterwarnings("ignore:distfuse copies weights")
@pytest.mark.parametrize("steps_before", [0, 1])
def test_weights_in_shared_memory_stay_there(steps_before):
    class Pair(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = (torch.nn.Linear(96, 96, bias=False).requires_grad_(False) for _ in range(2))

        def forward(self, x):
            return self.first(x) * self.second(x)

    model, x = distfuse.jit(Pair(), strict=True), torch.randn(8, 96)
    for _ in range(steps_before):
        model(x)
        assert model.second.weight.data_ptr() - model.first.weight.data_ptr() == model.first.weight.nbytes
    model.share_memory()
    torch.testing.assert_close(model(x), Pair.forward(model, x))
    assert all(weight.is_shared() for weight in model.parameters())


def test_weights_that_share_an_input_lie_side_by_side_and_still_look_apart():
    eager, compiled = pair(layers=2)
    train_step(compiled, tokens())
    mlp = compiled.base_model.model.model.layers[1].mlp
    gate, up = mlp.gate_proj.weight, mlp.up_proj.weight
    assert up.data_ptr() == gate.data_ptr() + gate.nbytes and up.untyped_storage().nbytes() == up.nbytes
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict(), rtol=0, atol=0)


def test_a_weight_that_another_tensor_shares_is_not_moved():
    models = pair(layers=2, target_modules=["up_proj"])
    for model in models:
        held = model.state_dict()
        train_step(model, tokens())
        held["base_model.model.model.layers.0.mlp.up_proj.base_layer.weight"].mul_(3)
    assert_same_step(models, tokens())
    assert any("stay apart" in note for note in distfuse.explain(models[1]).graphs[0].declined)


def test_the_module_keeps_its_identity_signatures_and_pickles():
    model = llama(layers=2, lora=False)
    signature = inspect.signature(model.model.layers[0].forward)
    assert distfuse.jit(model) is model and distfuse.jit(model) is model
    assert inspect.signature(model.model.layers[0].forward) == signature
    loss, stream = train_step(model, tokens())[0], io.BytesIO()
    torch.save(model, stream)
    stream.seek(0)
    torch.testing.assert_close(train_step(torch.load(stream, weights_only=False), tokens())[0], loss)


def test_a_loaded_model_stays_compiled_between_training_and_evaluation(tmp_path):
    llama(layers=2, lora=False).save_pretrained(tmp_path)
    model = distfuse.jit(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE), strict=True)
    train_step(model.train().eval().train(), tokens())
    explanation = distfuse.explain(model)
    assert [graph.region for graph in explanation.graphs] == ["LlamaDecoderLayer", "LlamaForCausalLM"]
    assert not explanation.fallbacks


def test_a_forward_that_is_replaced_after_jit_is_reported_and_one_that_is_wrapped_is_not():
    model = distfuse.jit(llama(layers=2, lora=False))
    first, second = model.model.layers
    first.forward = functools.partial(first.forward)
    second.forward = types.MethodType(type(second).forward, second)
    assert [fallback.name for fallback in distfuse.explain(model).fallbacks] == ["model.layers.1"]
    assert not distfuse.explain(distfuse.jit(model)).fallbacks


def test_a_module_without_blocks_is_one_region(executor):
    torch.manual_seed(0)
    layers = torch.nn.Linear(6, 8), torch.nn.BatchNorm1d(8), torch.nn.GELU(), torch.nn.Linear(8, 2)
    eager, x = torch.nn.Sequential(*layers).to(DEVICE), data(5, 6)
    compiled = distfuse.jit(copy.deepcopy(eager), strict=True)
    torch.testing.assert_close(compiled(x), eager(x))
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict())
    assert distfuse.explain(compiled).compilations == 1 and not distfuse.explain(compiled).fallbacks
