"""CUDA graphs replay by themselves, and change no result."""

import contextlib
import copy
import gc
import threading
import weakref

import pytest
import torch

import distfuse
from distfuse.capture import replay
from distfuse.compile.runtime import cuda_graph
from tests.replaying import allow_replays
from tests.support import FEW_ADAPTERS, data, distance, gradients_of, leaf, llama, tokens, train_step


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    return allow_replays(monkeypatch)


@pytest.fixture(scope="module")
def compiled():
    """Its copies share its graphs."""
    return distfuse.jit(llama(), strict=True)


def warm(model, replays, **options):
    for seed in range(6):
        replays.clear()
        train_step(model, tokens(seed=seed) | options)
    assert len(replays) >= 2
    replays.clear()
    return model


@pytest.fixture
def models(compiled, replays):
    """An eager model, and a compiled one that replays."""
    return llama(), warm(copy.deepcopy(compiled), replays)


@pytest.fixture
def captures(monkeypatch):
    """Says for each capture whether garbage could be collected in it."""
    seen, begin = [], replay.Pool._begin
    monkeypatch.setattr(replay.Pool, "_begin", lambda self: (seen.append(gc.isenabled()), begin(self)))
    return seen


def assert_same_step(models, seed=0):
    torch.testing.assert_close(*(train_step(model, tokens(seed=seed)) for model in models), rtol=1e-3, atol=1e-4)


def test_training_with_evaluation_and_generation_between_steps_follows_eager(models, replays):
    def history(model):
        optimizer, results = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1), []
        for seed in range(5):
            results.append(train_step(model, tokens(seed=seed))[0])
            optimizer.step()
            with torch.no_grad():
                results.append(model(**tokens(seed=99)).loss)
            if seed == 3:
                results.append(model.generate(tokens()["input_ids"], max_new_tokens=2, use_cache=True))
        return results  # Earlier ones must still be valid here.

    torch.testing.assert_close(*map(history, models), rtol=1e-4, atol=1e-4)
    assert len(replays) == 5 * 2 + 3 and len(set(replays)) == 3


def test_gradients_accumulate_over_forwards_that_are_all_in_flight(models, replays):
    for model in models:
        model.zero_grad()
        for _ in range(2):
            for loss in [model(**tokens(seed=seed)).loss for seed in range(3)]:
                loss.backward()
    assert replays and distance(*map(gradients_of, models)) < 1e-4


def test_outputs_and_gradients_that_are_kept_stay_valid_and_need_no_further_graphs(models, replays):
    def kept(model):
        results = []
        for seed in range(4):
            model.zero_grad()
            output = model(**tokens(seed=seed))
            output.loss.backward()
            results.append((output, next(p.grad for p in model.parameters() if p.requires_grad)))
        return [(output.loss.detach(), output.logits.detach() + 0, gradient) for output, gradient in results]

    torch.testing.assert_close(*map(kept, models), rtol=1e-3, atol=1e-4)
    assert len(replays) == 8 and len(set(replays)) == 2


def test_a_loss_on_the_logits_too_gets_its_gradients(models, replays):
    for model in models:
        model.zero_grad()
        output = model(**tokens(seed=1))
        (3 * output.loss + output.logits.square().mean()).backward()
    assert len(replays) == 1 and distance(*map(gradients_of, models)) < 1e-4
    assert_same_step(models)
    assert len(replays) == 3


def test_some_gradients_can_be_asked_for_and_none_is_accumulated(models, replays):
    def ask(model):
        model.zero_grad()
        return torch.autograd.grad(model(**tokens()).loss, [p for p in model.parameters() if p.requires_grad][3::9])

    torch.testing.assert_close(*map(ask, models), rtol=1e-3, atol=1e-4)
    assert len(replays) == 2 and all(p.grad is None for p in models[1].parameters())


def test_hooks_on_parameters_fire_once_a_step_and_before_earlier_blocks_are_done(compiled, replays, monkeypatch):
    """DDP sends a bucket from such a hook."""
    monkeypatch.setattr(replay, "BUCKET_BYTES", 1)
    models, seen = (llama(), copy.deepcopy(compiled)), []
    for model in models:
        for block in model.base_model.model.model.layers:
            block.mlp.up_proj.lora_B.default.weight.register_hook(lambda gradient: 2 * gradient)
            block.mlp.up_proj.lora_A.default.weight.register_post_accumulate_grad_hook(
                lambda _: seen.append(len(replays))
            )
    warm(models[1], replays)
    assert len(seen) == 6 * 3 and seen[-3:] == [2, 3, 4]
    assert_same_step(models)


def test_a_step_that_ends_in_an_exception_leaves_the_next_ones_right(models, replays):
    def fail(_gradient):
        raise KeyError("in a hook")

    with [p for p in models[1].parameters() if p.requires_grad][-1].register_hook(fail), pytest.raises(KeyError):
        train_step(models[1], tokens())
    for seed in range(3):
        replays.clear()
        assert_same_step(models, seed)
    assert len(replays) == 2


def test_backward_is_refused_twice_after_a_write_to_a_weight_and_for_a_second_derivative(models):
    model = models[1]
    loss = model(**tokens()).loss
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(
            model(**tokens()).loss, list(filter(lambda p: p.requires_grad, model.parameters())), create_graph=True
        )
    loss = model(**tokens()).loss
    with torch.no_grad():
        model.base_model.model.model.layers[1].mlp.down_proj.weight.mul_(2)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_a_retained_graph_survives_other_steps(models):
    def second_backward(model):
        loss = model(**tokens(seed=5)).loss
        loss.backward(retain_graph=True)
        train_step(model, tokens(seed=6))
        model.zero_grad()
        loss.backward()
        return gradients_of(model)

    assert distance(*map(second_backward, models)) < 1e-4


def test_replaced_weights_are_seen(models):
    for model in models:
        for parameter in model.parameters():
            parameter.data = parameter.data * 1.5
    for seed in range(5):
        assert distance(*(train_step(model, tokens(seed=seed))[1] for model in models)) < 1e-4


def test_a_step_that_fills_a_cache_replays_both_ways_and_the_cache_stays_right(compiled, replays):
    eager, compiled = llama(), copy.deepcopy(compiled)

    def step(model, seed, through_the_cache):
        model.zero_grad()
        output = model(**tokens(seed=seed), use_cache=True)
        held = [x for layer in output.past_key_values.layers for x in (layer.keys, layer.values)]
        (output.loss + sum(x.square().mean() for x in held if through_the_cache)).backward()
        return [x.detach() for x in held], gradients_of(model)

    for seed in range(6):
        replays.clear()
        got, want = (step(model, seed, False) for model in (compiled, eager))
    assert len(replays) == 2
    later = [step(model, 9, True) for model in (compiled, eager)]
    torch.testing.assert_close((got, later[0]), (want, later[1]), rtol=1e-3, atol=1e-4)


def test_backward_sees_the_mask_that_the_last_replay_made(replays, monkeypatch):
    def function(x, left, right):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, left @ right)

    monkeypatch.setattr(cuda_graph, "FEWEST_STEPS", 1)
    compiled = distfuse.jit(function, strict=True)
    for _ in range(6):
        arguments = leaf(2, 2, 12, 8), data(2, 1, 12, 80), data(2, 1, 80, 12)
        gradients = [torch.autograd.grad(f(*arguments).square().sum(), arguments[0]) for f in (compiled, function)]
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
    assert replays


def test_dropout_draws_anew_and_follows_the_seed_with_checkpointing_too(replays):
    model = distfuse.jit(llama(layers=2, lora_dropout=0.3, **FEW_ADAPTERS), strict=True)

    def step(seed=None):
        if seed is not None:
            torch.manual_seed(seed)
        return train_step(model, tokens())[1]

    launched = step(seed=1)
    later = [step() for _ in range(5)]
    assert replays and distance(later[-1], later[-2]) > 0.05
    assert distance(step(seed=1), launched) < 1e-4
    model.gradient_checkpointing_enable()
    for _ in range(5):
        replays.clear()
        assert distance(step(seed=1), launched) < 1e-4
    assert len(replays) == 2


def test_all_weights_train_with_a_tied_head(replays):
    eager = llama(layers=2, lora=False, sizes={"tie_word_embeddings": True})
    assert_same_step((eager, warm(distfuse.jit(copy.deepcopy(eager), strict=True), replays)))
    assert len(replays) == 2


def test_a_step_goes_on_when_its_capture_does_not_fit(compiled, replays, monkeypatch):
    @contextlib.contextmanager
    def too_large(_pool):
        attempts.append(None)
        raise torch.OutOfMemoryError
        yield

    monkeypatch.setattr(replay.Pool, "capturing", too_large)
    attempts, models = [], (copy.deepcopy(compiled), llama())
    for _ in range(6):
        assert_same_step(models)
    assert len(attempts) == 1 and not replays


def test_no_garbage_is_collected_in_a_capture(captures, monkeypatch):
    monkeypatch.setattr(cuda_graph, "FEWEST_STEPS", 1)
    compiled = distfuse.jit(lambda x: x.sin(), strict=True)
    for _ in range(3):
        compiled(data(4))
    assert captures == [False] and gc.isenabled()


@pytest.mark.parametrize(("rows", "replayed"), [(80, True), (320_000, False)])
def test_a_small_plan_does_not_copy_a_large_argument_to_replay(rows, replayed, replays, monkeypatch):
    monkeypatch.setattr(cuda_graph, "FEWEST_STEPS", 1)
    compiled, table = distfuse.jit(lambda x: x[:4].sin(), strict=True), data(rows, 80)
    for _ in range(3):
        compiled(table)
    assert bool(replays) == replayed


@pytest.mark.parametrize(
    "change",
    [
        lambda patch: patch.setenv("DISTFUSE_CUDA_GRAPHS", "0"),
        lambda patch: patch.setattr(cuda_graph, "MOST_FLOPS_PER_STEP", 0),
        lambda patch: patch.setattr(cuda_graph, "MOST_BYTES_PER_STEP", 0),
    ],
    ids=["turned off", "large products", "large tensors"],
)
def test_a_step_is_launched_where_a_cuda_graph_is_unwanted(change, compiled, replays, monkeypatch):
    change(monkeypatch)
    models = llama(), copy.deepcopy(compiled)
    for seed in range(6):
        assert_same_step(models, seed)
    assert not replays


def test_a_head_that_skips_ignored_tokens_is_launched_after_the_replay(compiled, replays, monkeypatch):
    monkeypatch.setattr(cuda_graph, "WORTH_A_SYNC", 0)
    models, captured = (llama(), copy.deepcopy(compiled)), set()
    monkeypatch.setattr(cuda_graph, "WRAPPERS", [lambda runs, launch: (captured.update(x for x, _ in runs), launch())])
    warm(models[1], replays)
    assert_same_step(models)
    assert len(replays) == 2 and not any("linear_cross_entropy" in x.plan.launcher for x in captured)
    torch.testing.assert_close(*(model(**tokens()).logits + 0 for model in models), rtol=1e-4, atol=1e-4)


def test_a_thread_launches_a_plan_before_it_captures_it(captures, monkeypatch):
    monkeypatch.setattr(cuda_graph, "FEWEST_STEPS", 1)
    compiled, x, counts = distfuse.jit(lambda x: x.sin(), strict=True), data(4), []
    for _ in range(2):
        compiled(x)
    thread = threading.Thread(target=lambda: [counts.append((compiled(x).shape, len(captures))) for _ in range(2)])
    thread.start()
    thread.join()
    assert counts == [((4,), 0), ((4,), 1)]


def test_capturing_waits_until_there_is_memory_to_spare(compiled, replays, monkeypatch):
    model = copy.deepcopy(compiled)
    for spare in (False, True):
        monkeypatch.setattr(cuda_graph, "has_memory_to_spare", lambda _, spare=spare: spare)
        for _ in range(8):
            train_step(model, tokens())
        assert bool(replays) == spare


@pytest.mark.long(but=["the model is dropped"])
@pytest.mark.parametrize("end", ["other sizes", "the model is dropped"])
def test_cuda_graphs_are_freed_even_while_a_loss_is_kept(end, replays, monkeypatch):
    pools, make = weakref.WeakSet(), replay.Pool
    monkeypatch.setattr(replay, "Pool", lambda device: (pool := make(device), pools.add(pool))[0])
    model = warm(distfuse.jit(llama(layers=2, **FEW_ADAPTERS), strict=True), replays)
    loss = model(**tokens()).loss
    loss.backward()
    assert len(pools) == 1
    if end == "other sizes":
        model(**tokens(length=21))
    else:
        del model
        gc.collect()
    assert not pools and loss.grad_fn
