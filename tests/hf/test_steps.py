"""A transformers model is one graph from token ids to loss, with the masks that it would build eagerly."""

import copy
import inspect
import types
import weakref

import pytest
import torch

import distfuse
from distfuse.capture import binding
from distfuse.hf.steps import StepForward
from tests.replaying import allow_replays
from tests.support import DEVICE, FEW_ADAPTERS, distance, gradients_of, llama, tokens, train_step


@pytest.fixture(scope="module")
def pair():
    return distfuse.jit(llama(layers=2, **FEW_ADAPTERS), strict=True), llama(layers=2, **FEW_ADAPTERS)


def declined(model):
    return [note for note in distfuse.explain(model).outside if "one by one" in note]


def positions(*lengths):
    return torch.cat([torch.arange(length, device=DEVICE) for length in lengths]).expand(2, -1)


ONES = torch.ones(2, 20, dtype=torch.long, device=DEVICE)
ARGUMENTS = {
    "nothing": ({}, False),
    "a mask of ones": ({"attention_mask": ONES}, False),
    "padding": ({"attention_mask": ONES.cumsum(1).le(17).long()}, True),
    "positions": ({"position_ids": positions(20)}, False),
    "packed rows": ({"position_ids": positions(12, 8)}, True),
}


def test_a_mask_is_built_where_eager_builds_one_however_the_batches_alternate(pair, monkeypatch):
    models, seen = copy.deepcopy(pair), []
    block = models[0].base_model.model.model.layers[0].forward
    call = block.call_in_step
    monkeypatch.setattr(
        block, "call_in_step", lambda *given: seen.append(given[1]["attention_mask"] is not None) or call(*given)
    )
    for name in [*ARGUMENTS, *reversed(list(ARGUMENTS)[:-1])]:
        batch, masked = tokens() | ARGUMENTS[name][0], ARGUMENTS[name][1]
        assert distance(*(train_step(model, batch)[1] for model in models)) < 1e-4, name
        assert seen.pop() == masked, name
    assert not declined(models[0])


def test_hidden_states_keep_their_gradients_step_after_step(pair, monkeypatch):
    allow_replays(monkeypatch)

    def gradient(model, seed):
        output = model(**tokens(seed=seed), output_hidden_states=True)
        return torch.autograd.grad(output.loss, output.hidden_states[1])

    models = copy.deepcopy(pair)
    for seed in range(6):
        torch.testing.assert_close(*(gradient(model, seed) for model in models), rtol=1e-3, atol=1e-5)


def test_a_cache_has_eagers_dtypes_under_autocast():
    def dtypes(model):
        with torch.autocast(DEVICE, torch.bfloat16):
            cache = model(**tokens(), use_cache=True).past_key_values
        return [(layer.keys.dtype, layer.values.dtype) for layer in cache.layers]

    assert dtypes(distfuse.jit(llama(layers=2, lora=False), strict=True)) == dtypes(llama(layers=2, lora=False))


def test_a_copy_of_a_model_whose_forward_is_wrapped_as_by_accelerate_runs_its_own_weights():
    eager = llama(layers=2, lora=False)
    model = distfuse.jit(copy.deepcopy(eager), strict=True)
    model.forward = types.MethodType(torch.autocast(DEVICE, enabled=False)(model.forward.__func__), model)
    twins = copy.deepcopy((model, eager))
    for twin in twins:
        twin.model.norm.weight.data.mul_(2)
    assert distance(*(train_step(twin, tokens())[1] for twin in twins)) < 1e-4
    assert inspect.signature(model.forward).parameters == inspect.signature(eager.forward).parameters


def test_copies_of_a_model_share_its_graphs_and_none_of_its_weights(pair, monkeypatch):
    replays, twins = allow_replays(monkeypatch), [copy.deepcopy(pair) for _ in range(2)]
    torch.manual_seed(0)
    for parameters in zip(*(model.parameters() for model in twins[1])):
        noise = 0.05 * torch.randn_like(parameters[0])
        for parameter in parameters:
            parameter.data.add_(noise)
    train_step(twins[0][0], tokens())
    before = distfuse.explain(pair[0]).compilations
    for seed in range(5):
        for models in twins:
            assert distance(*(train_step(model, tokens(seed=seed))[1] for model in models)) < 1e-4
    assert distfuse.explain(pair[0]).compilations == before and len(set(replays)) == 4


def test_adapters_that_go_off_and_on_replay_in_both_states(pair, monkeypatch):
    replays, models = allow_replays(monkeypatch), copy.deepcopy(pair)

    def margin(model, seed):
        with torch.no_grad():
            with model.disable_adapter():
                reference = model(**tokens(seed=seed)).loss
            return model(**tokens(seed=seed)).loss - reference

    for seed in range(5):
        replays.clear()
        torch.testing.assert_close(*(margin(model, seed) for model in models), rtol=1e-3, atol=1e-5)
    assert len(set(replays)) == 2


@pytest.mark.long
def test_preference_tuning_with_evaluation_and_checkpointing_takes_few_graphs():
    model = llama(layers=2, **FEW_ADAPTERS)
    model.gradient_checkpointing_enable()
    distfuse.jit(model, strict=True)
    for step, training in enumerate([True, True, False, True, False]):
        batch = tokens(rows=2 + step, length=12 + step, padded=True)
        with torch.no_grad(), model.train(training).disable_adapter():
            reference = model(**batch).loss
        with torch.set_grad_enabled(training):
            loss = model(**batch).loss - reference
        if training:
            loss.backward()
    assert distfuse.explain(model).compilations == 9 and not declined(model)


def fully_trained(tier):
    models = [llama(layers=2, lora=False) for _ in range(2)]
    if tier == "blocks":
        models[0].model.layers[0].register_forward_hook(lambda *_: None)
    return distfuse.jit(models[0], strict=True), models[1]


@pytest.mark.long(but=["step"])
@pytest.mark.parametrize("tier", ["step", "blocks"])
def test_two_lengths_in_one_backward_pass_with_checkpointing(tier):
    models = fully_trained(tier)
    for model in models:
        model.gradient_checkpointing_enable()
        sum(model(**tokens(length=length)).loss for length in (9, 13)).backward()
    assert distance(*map(gradients_of, models)) < 1e-4


@pytest.mark.parametrize("tier", ["step", "blocks"])
def test_a_step_frees_its_cache_and_autograd_graph_so_the_vocabulary_may_grow(tier, no_collector):
    models, batch = fully_trained(tier), tokens() | {"use_cache": True}
    for model in models:
        output = model(**batch)
        output.loss.backward()
        keys = weakref.ref(output.past_key_values.layers[0].keys)
        del output
        assert keys() is None
        torch.manual_seed(0)
        model.resize_token_embeddings(140, mean_resizing=False)
    assert distance(*(train_step(model, batch)[1] for model in models)) < 1e-4


def test_switching_checkpointing_off_and_on_at_every_step_neither_compiles_nor_unbinds(pair, monkeypatch):
    model, counts = copy.deepcopy(pair[0]), []
    monkeypatch.setattr(StepForward, "_block_by_block", None)
    for number in range(8):
        model.gradient_checkpointing_disable()
        model.gradient_checkpointing_enable()
        if number == 6:
            monkeypatch.setattr(binding, "run_through_guards", None)
        train_step(model, tokens())
        counts.append(distfuse.explain(model).compilations)
    assert len(set(counts)) == 1
