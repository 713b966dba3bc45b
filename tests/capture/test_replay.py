"""CUDA graphs replay by themselves, and change no result."""

import copy
import gc
import threading
import weakref

import pytest
import torch

import distfuse
from distfuse.compile.runtime import cuda_graph, replay
from distfuse.compile.runtime.pool import MOST_MISSES, POOLS
from distfuse.internals import python_api
from tests.replaying import allow_replays
from tests.support import DEVICE, data, distance, gradients_of, leaf, llama, tokens, train_step


@pytest.fixture(autouse=True)
def without_a_gpu(monkeypatch):
    allow_replays(monkeypatch)


@pytest.fixture
def replays(monkeypatch):
    seen, original = [], cuda_graph.CudaGraph.replay
    monkeypatch.setattr(
        cuda_graph.CudaGraph, "replay", lambda self, inputs: (seen.append(id(self)), original(self, inputs))
    )
    return seen


both_kinds = pytest.mark.parametrize("models", ["small", "pooled"], indirect=True)


@pytest.fixture
def models(replays, request, monkeypatch):
    """An eager model, and a compiled one whose recordings are made."""
    if getattr(request, "param", None) == "pooled":
        monkeypatch.setattr(replay, "MOST_BYTES_PER_STEP", 0)
    eager = llama()
    compiled = distfuse.jit(copy.deepcopy(eager), strict=True)
    for seed in range(4):
        train_step(compiled, tokens(seed=seed))
    assert replays
    replays.clear()
    yield eager, compiled
    for pool in list(POOLS.values()):
        pool.end()


def test_training_with_evaluation_between_steps_follows_eager(models, replays):
    def history(model):
        optimizer, losses = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1), []
        for seed in range(6):
            losses.append(train_step(model, tokens(seed=seed))[0])
            optimizer.step()
            with torch.no_grad():
                losses.append(model(**tokens(seed=99)).loss)
        return torch.stack(losses)  # Earlier results must still be valid here.

    torch.testing.assert_close(*map(history, models), rtol=1e-4, atol=1e-4)
    assert len(replays) >= 6 * 6 and len(set(replays)) < len(replays) / 2


@both_kinds
def test_gradients_accumulate_over_forwards_that_are_all_in_flight(models, replays):
    for model in models:
        model.zero_grad()
        for _ in range(2):
            for loss in [model(**tokens(seed=seed)).loss for seed in range(3)]:
                loss.backward()
    assert replays and distance(*map(gradients_of, models)) < 1e-4


@both_kinds
def test_hidden_states_and_gradients_that_are_kept_stay_valid(models, replays):
    def kept(model):
        results = []
        for seed in range(12):
            model.zero_grad()
            output = model(**tokens(seed=seed), output_hidden_states=True)
            output.loss.backward()
            results += [output.hidden_states[2].detach(), next(p.grad for p in model.parameters() if p.requires_grad)]
        return results

    torch.testing.assert_close(*map(kept, models), rtol=1e-3, atol=1e-4)
    assert replays


@both_kinds
def test_a_retained_graph_survives_other_steps(models):
    def second_backward(model):
        loss = model(**tokens(seed=5)).loss
        loss.backward(retain_graph=True)
        train_step(model, tokens(seed=6))
        model.zero_grad()
        loss.backward()
        return gradients_of(model)

    assert distance(*map(second_backward, models)) < 1e-4


@both_kinds
def test_replaced_weights_are_seen(models):
    for model in models:
        for parameter in model.parameters():
            parameter.data = parameter.data * 1.5
    for seed in range(5):
        assert distance(*(train_step(model, tokens(seed=seed))[1] for model in models)) < 1e-4


def test_only_the_first_block_copies_what_all_blocks_read(models, monkeypatch):
    copying, original = [], cuda_graph.CudaGraph.replay
    monkeypatch.setattr(
        cuda_graph.CudaGraph, "replay", lambda self, x: (copying.append(self.copied), original(self, x))
    )
    loss = models[1](**tokens()).loss
    assert list(map(len, copying[:3])) == [3, 0, 0]  # The hidden states, and the rotation's cosines and sines.
    torch.testing.assert_close(loss, models[0](**tokens()).loss, rtol=1e-4, atol=1e-4)


def test_a_step_that_fills_a_cache_replays_both_ways_and_the_cache_stays_right(replays):
    eager = llama()
    compiled = distfuse.jit(copy.deepcopy(eager), strict=True)

    def step(model, seed, through_the_cache):
        model.zero_grad()
        output = model(**tokens(seed=seed), use_cache=True)
        held = [x for layer in output.past_key_values.layers for x in (layer.keys, layer.values)]
        (output.loss + sum(x.square().mean() for x in held if through_the_cache)).backward()
        return [x.detach() for x in held], gradients_of(model)

    for seed in range(6):
        replays.clear()
        got, want = (step(model, seed, False) for model in (compiled, eager))
    assert len(replays) >= 2 * 3
    later = [step(model, 9, True) for model in (compiled, eager)]
    torch.testing.assert_close((got, later[0]), (want, later[1]), rtol=1e-3, atol=1e-4)


def test_backward_sees_the_mask_that_the_last_replay_made(replays, monkeypatch):
    def function(x, left, right):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, left @ right)

    monkeypatch.setattr(replay, "FEWEST_STEPS", 1)
    compiled = distfuse.jit(function, strict=True)
    for _ in range(6):
        arguments = leaf(2, 2, 12, 8), data(2, 1, 12, 80), data(2, 1, 80, 12)
        gradients = [torch.autograd.grad(f(*arguments).square().sum(), arguments[0]) for f in (compiled, function)]
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
    assert replays


class Stack(torch.nn.Module):
    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Linear(80, 80) for _ in range(4))

        def forward(self, x, shift):
            for layer in self.layers:
                x = (layer(x) + shift).tanh()
            return x

    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(self.Block() for _ in range(3))

    def forward(self, x, between):
        shift = x.detach() * 2
        for block in self.blocks:
            x = block(x, shift)
            between(self, shift)
        return x


@pytest.mark.parametrize(
    "between",
    [
        lambda model, shift: shift.add_(1),
        lambda model, shift: model.blocks[2].layers[0].bias.data.add_(1),
        lambda model, shift: setattr(model.blocks[2].layers[1], "__class__", Doubled),
    ],
    ids=["an argument", "a weight", "a class"],
)
def test_what_the_loop_changes_between_blocks_is_seen(between, replays):
    eager, x = Stack().to(DEVICE), data(5, 80)
    compiled = distfuse.jit(copy.deepcopy(eager), strict=True)
    for _ in range(5):
        compiled(x, lambda *_: None).sum().backward()
    assert replays
    torch.testing.assert_close(compiled(x, between), eager(x, between), rtol=1e-4, atol=1e-4)


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_dropout_draws_anew_and_follows_the_seed(replays):
    model = distfuse.jit(llama(lora_dropout=0.3), strict=True)

    def step(seed=None):
        if seed is not None:
            torch.manual_seed(seed)
        return train_step(model, tokens())[1]

    before_recording = step(seed=1)
    later = [step() for _ in range(5)]
    assert replays and distance(later[-1], later[-2]) > 0.05
    assert distance(step(seed=1), before_recording) < 1e-4


def test_a_step_goes_on_when_its_recording_does_not_fit(replays, monkeypatch):
    def too_large(*_args):
        attempts.append(None)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(cuda_graph, "_capture", too_large)
    attempts, models = [], (distfuse.jit(llama(), strict=True), llama())
    for _ in range(6):
        assert distance(*(train_step(model, tokens())[1] for model in models)) < 1e-4
    assert len(attempts) == 4 and not replays  # Once for each block, and for the loss.


def test_no_garbage_is_collected_while_a_graph_is_recorded(monkeypatch):
    collecting, original = [], cuda_graph._capture
    monkeypatch.setattr(cuda_graph, "_capture", lambda *args: collecting.append(gc.isenabled()) or original(*args))
    monkeypatch.setattr(replay, "FEWEST_STEPS", 1)
    compiled = distfuse.jit(lambda x: x.sin(), strict=True)
    for _ in range(3):
        compiled(data(4))
    assert collecting == [False] and gc.isenabled()


@pytest.mark.parametrize(("rows", "replayed"), [(80, True), (80_000, False)])
def test_a_small_plan_does_not_copy_a_large_argument_to_replay(rows, replayed, replays, monkeypatch):
    monkeypatch.setattr(replay, "FEWEST_STEPS", 1)
    compiled, table = distfuse.jit(lambda x: x[:4].sin(), strict=True), data(rows, 80)
    for _ in range(3):
        compiled(table)
    assert bool(replays) == replayed


def test_recording_can_be_turned_off(replays, monkeypatch):
    monkeypatch.setenv("DISTFUSE_CUDA_GRAPHS", "0")
    model = distfuse.jit(llama(), strict=True)
    for _ in range(4):
        train_step(model, tokens())
    assert not replays


def test_a_thread_launches_a_plan_before_it_records_it(monkeypatch):
    recorded, original = [], cuda_graph._capture
    monkeypatch.setattr(cuda_graph, "_capture", lambda *args: recorded.append(None) or original(*args))
    monkeypatch.setattr(replay, "FEWEST_STEPS", 1)
    compiled, x, counts = distfuse.jit(lambda x: x.sin(), strict=True), data(4), []
    for _ in range(2):
        compiled(x)
    thread = threading.Thread(target=lambda: [counts.append((compiled(x).shape, len(recorded))) for _ in range(2)])
    thread.start()
    thread.join()
    assert counts == [((4,), 0), ((4,), 1)]


def test_a_replayed_step_keeps_backward_on_its_thread_until_its_graph_is_gone(models):
    threads, first = [], next(p for p in models[1].parameters() if p.requires_grad)
    first.register_post_accumulate_grad_hook(lambda _: threads.append(threading.current_thread()))
    losses = [models[1](**tokens()).loss for _ in range(2)]
    losses.pop().backward()
    assert threads == [threading.current_thread()] and not torch.autograd.is_multithreading_enabled()
    losses.clear()
    assert torch.autograd.is_multithreading_enabled()
    with torch.autograd.set_multithreading_enabled(False):
        train_step(models[1], tokens())
        assert not torch.autograd.is_multithreading_enabled()


def test_losses_that_are_kept_need_no_further_recordings(models, replays):
    losses = [[train_step(model, tokens(seed=seed))[0] for seed in range(6)] for model in models]
    torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-4)
    assert len(set(replays)) == 2 * 3 + 1  # Each block both ways, and the head with its loss.


@pytest.mark.parametrize("limit", ["WORTH_A_SYNC", "MOST_LOGIT_BYTES"])
def test_a_large_head_is_not_recorded(limit, replays, monkeypatch):
    monkeypatch.setattr(replay, limit, 0)
    model = distfuse.jit(llama(), strict=True)
    for _ in range(6):
        train_step(model, tokens())
    assert len(set(replays)) == 2 * 3


def test_recording_waits_until_there_is_memory_to_spare(replays, monkeypatch):
    model = distfuse.jit(llama(), strict=True)
    for spare in (False, True):
        monkeypatch.setattr(replay, "_has_memory_to_spare", lambda _, spare=spare: spare)
        for _ in range(8):
            train_step(model, tokens())
        assert bool(replays) == spare


@pytest.mark.parametrize("in_memory", [True, False])
def test_another_user_of_a_storage_is_seen_until_it_is_gone(in_memory, monkeypatch):
    assert python_api._uses_lie_there()
    monkeypatch.setattr(python_api, "_uses_lie_there", lambda: in_memory)
    tensors = [data(3) for _ in range(4)]
    read = python_api.uses_reader(tensors)
    alone, view = read(), tensors[2].data[1:]
    assert read() != alone
    del view
    assert read() == alone


pooled = pytest.mark.parametrize("models", ["pooled"], indirect=True)


@pooled
def test_a_pooled_layer_does_not_replay_over_a_later_result_that_is_kept(models, replays):
    def last_block(model, seed):
        kept = []
        with model.base_model.model.model.norm.register_forward_pre_hook(lambda _, x: kept.append(x[0].detach())):
            train_step(model, tokens(seed=seed))
        return kept[0]

    got, want = (last_block(model, 1) for model in reversed(models))
    assert len(replays) == 3  # Forward only.
    assert distance(*(train_step(model, tokens(seed=2))[1] for model in models)) < 1e-4
    assert distance(got, want) < 1e-4 and len(replays) == 3
    del got
    replays.clear()
    train_step(models[1], tokens())
    assert len(replays) == 3


@pooled
def test_a_pool_is_freed_when_sizes_change_and_is_made_again_ever_later(models, replays):
    def steps(count, length):
        replays.clear()
        for seed in range(count):
            assert distance(*(train_step(model, tokens(length=length, seed=seed))[1] for model in models)) < 1e-4
        return len(replays)

    steps(1, 21)
    assert not POOLS and steps(3, 21) and POOLS
    assert not steps(4, 22) and not POOLS


@pooled
def test_a_pool_is_freed_with_its_model(models):
    assert POOLS
    models[1].base_model.model.model.layers = torch.nn.ModuleList()
    list(models[1].parameters())
    gc.collect()
    assert not POOLS


@pooled
def test_a_pool_that_keeps_missing_its_turn_is_freed_even_while_a_loss_is_kept(models):
    loss = models[1](**tokens()).loss
    loss.backward()
    recordings = weakref.WeakSet(m.purpose.last for pool in POOLS.values() for m in pool.members.values())
    assert len(recordings) == 3
    for _ in range(2 * MOST_MISSES + 1):
        models[1](**tokens()).loss.add(models[1](**tokens()).loss).backward()
    gc.collect()
    assert not POOLS and not recordings and loss.grad_fn


def test_a_checkpoint_that_runs_again_in_backward_keeps_no_activations(monkeypatch):
    monkeypatch.setattr(replay, "MOST_BYTES_PER_STEP", 0)
    model = distfuse.jit(llama(), strict=True)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    for _ in range(5):
        train_step(model, tokens())
    assert not POOLS


def test_multithreading_comes_back_after_a_graph_went_in_inference_mode(models):
    loss = models[1](**tokens()).loss
    with torch.inference_mode():
        del loss
    train_step(models[1], tokens())
    assert torch.autograd.is_multithreading_enabled()


@pooled
def test_a_pool_replays_at_once_after_an_evaluation(models, replays):
    with torch.no_grad():
        models[1].eval()(**tokens())
    replays.clear()
    assert distance(*(train_step(model.train(), tokens())[1] for model in models)) < 1e-4
    assert len(replays) == 3
