"""A model's forward is one graph where that is safe, and otherwise runs block by block and says why."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import distfuse
from tests.replaying import allow_replays
from tests.support import DEVICE, data


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = nn.Linear(8, 8), []

    def forward(self, x):
        return self.layer(x).tanh()


class Stack(nn.Module):
    def __init__(self, loop, block=Block):
        super().__init__()
        self.blocks, self.loop = nn.ModuleList(block() for _ in range(3)), loop
        self.first, self.memory = nn.Linear(8, 8), nn.Buffer(torch.zeros(4, 8))

    def forward(self, x):
        return self.loop(self, self.first(x))


def plain(model, x):
    for block in model.blocks:
        x = block(x)
    return x


def with_skips(model, x):
    earlier = []
    for number, block in enumerate(model.blocks):
        earlier.append(x[:, : len(x.T)].flip(1))
        x = block(x) + number * earlier[0] / x.shape[0]
    return torch.stack([x, *earlier]).sum(0)


def with_a_block_twice(model, x):
    return model.blocks[0](plain(model, x))


def checkpointed(model, x):
    for block in model.blocks:
        x = checkpoint(block, x, use_reentrant=False)
    return x


def checkpointed_in_pairs(model, x):
    return checkpoint(lambda x: model.blocks[1](model.blocks[0](x)), x, use_reentrant=False)


def stopping_early(model, x):
    for block in model.blocks:
        x = block(x) if x.sum() < 1e9 else x
    return x


def writing_in_place(model, x):
    shift = x.detach().clone()
    for block in model.blocks:
        x = block(x + shift)
        shift.add_(1)
    return x


def partly_without_gradients(model, x):
    with torch.no_grad():
        x = model.blocks[0](x)
    return model.blocks[1](x)


def partly_under_autocast(model, x):
    with torch.autocast(DEVICE, torch.bfloat16, enabled=False):
        return plain(model, x)


def indexing(model, x):
    for block in model.blocks:
        x = block(x)[0].expand(4, 8)
    return x


def noting_afterwards(model, x):
    x = plain(model, x)
    model.last = x.detach()
    return x


def remembering(model, x):
    x = model.blocks[0](x)
    model.memory[:] = x
    return model.blocks[1](x)


class Counting(Block):
    def forward(self, x):
        self.calls.append(None)
        return super().forward(x)


class Breaking(Block):
    def forward(self, x):
        torch.compiler.disable(self.calls.append)(None)
        return super().forward(x)


class Normalising(Block):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)

    def forward(self, x):
        return self.norm(super().forward(x))


class GivingATuple(Block):
    def forward(self, x):
        return super().forward(x)[:1], None


class Narrowing(Block):
    def forward(self, x):
        return super().forward(x)[1:]


def reasons(model):
    return [note.partition(" one by one as ")[2] for note in distfuse.explain(model).outside if "one by one" in note]


def trained_beside_eager(eager):
    compiled, x = distfuse.jit(copy.deepcopy(eager), strict=True), data(4, 8)

    def outcome(model):
        model.zero_grad()
        (result := model(x)).square().sum().backward()
        calls = [len(block.calls) for block in model.blocks]
        return result, [p.grad for p in model.parameters()], list(model.buffers()), calls

    for _ in range(5):
        x = x + 1
        torch.testing.assert_close(outcome(compiled), outcome(eager), rtol=1e-3, atol=1e-4)
    return compiled


@pytest.mark.parametrize("loop", [plain, with_skips, with_a_block_twice, checkpointed, noting_afterwards])
def test_a_loop_and_the_code_around_it_replay_as_one_graph(loop, monkeypatch):
    replays = allow_replays(monkeypatch)
    compiled = trained_beside_eager(Stack(loop).to(DEVICE))
    assert [graph.region for graph in distfuse.explain(compiled).graphs] == ["Block", "Stack"]
    assert len(replays) == 5 and not distfuse.explain(compiled).outside


@pytest.mark.parametrize(
    ("loop", "block", "reason"),
    [
        (stopping_early, Block, "Data-dependent"),
        (checkpointed_in_pairs, Block, "no plain checkpoint"),
        (writing_in_place, Block, "writes in place"),
        (remembering, Block, "writes in place"),
        (partly_without_gradients, Block, "switches gradients"),
        (partly_under_autocast, Block, "autocast"),
        (plain, Counting, "Counting changes"),
        (plain, Breaking, "Breaking is not one graph"),
        (plain, Normalising, "Normalising writes to a tensor"),
        (indexing, GivingATuple, "does not return one tensor"),
        (plain, Narrowing, "does not return one tensor"),
    ],
)
def test_what_is_no_step_runs_once_block_by_block_and_says_why(loop, block, reason):
    (said,) = reasons(trained_beside_eager(Stack(loop, block).to(DEVICE)))
    assert reason in said


def test_a_step_that_is_declined_half_way_draws_the_same_random_numbers():
    def dropping(model, x):
        return plain(model, nn.functional.dropout(x, 0.5))

    model, states = distfuse.jit(Stack(dropping, Narrowing).to(DEVICE), strict=True), []
    for _ in range(3):  # The last does not try the step.
        torch.manual_seed(0)
        states.append((model(torch.ones(4, 8, device=DEVICE)), torch.rand(1, device=DEVICE)))
    torch.testing.assert_close(states[0], states[2])


def test_a_hook_between_blocks_runs_at_each_call_and_the_step_is_back_once_it_is_gone(monkeypatch):
    replays, seen = allow_replays(monkeypatch), []
    model, x = distfuse.jit(Stack(plain).to(DEVICE), strict=True), data(4, 8)
    with model.blocks[1].register_forward_pre_hook(lambda *_: seen.append(None)):
        for _ in range(4):
            model(x)
    assert len(seen) == 4 and not replays and reasons(model) == ["blocks.1 has a hook"]
    for _ in range(3):
        model(x)
    assert replays


def test_a_checkpointed_block_saves_only_its_inputs():
    def results_and_saved(loop):
        model = distfuse.jit(Stack(loop).to(DEVICE), strict=True)
        model(data(64, 8))
        return distfuse.explain(model).graphs[0].stages["forward"].rpartition("return")[2].split(",")

    assert len(results_and_saved(checkpointed)) == 1 < len(results_and_saved(plain))


def test_a_checkpoint_around_the_whole_model_recomputes_what_it_ran():
    eager, x = Stack(indexing, GivingATuple).to(DEVICE), data(4, 8)
    models = distfuse.jit(copy.deepcopy(eager), strict=True), eager
    for model in models:
        checkpoint(model, x, use_reentrant=False).sum().backward()
    torch.testing.assert_close(*(model.first.weight.grad for model in models))


def test_the_features_of_frozen_blocks_need_no_gradient():
    model = Stack(lambda model, x: (x := plain(model, x).relu(), x * model.gain))
    model.requires_grad_(False).gain = nn.Parameter(torch.ones(8))
    features, scaled = distfuse.jit(model.to(DEVICE), strict=True)(data(4, 8))
    assert scaled.requires_grad and not features.requires_grad


def weighted_without_gradients(logits, _hidden):
    with torch.no_grad():
        weights = logits.exp()
    return (weights * logits).mean()


def shifted_before_a_write(logits, hidden):
    shift = hidden.clone()
    result = logits + shift
    shift.add_(1)
    return result * shift


class WithHead(Stack):
    def __init__(self, score):
        super().__init__(lambda model, x: score(model.head(x := plain(model, x)), x))
        self.head = nn.Linear(8, 8)

    def get_output_embeddings(self):
        return self.head


@pytest.mark.parametrize("score", [weighted_without_gradients, shifted_before_a_write])
def test_code_on_the_logits_keeps_its_mode_and_its_order(score):
    assert reasons(trained_beside_eager(WithHead(score).to(DEVICE)))


def test_logits_that_are_returned_are_those_that_were_scored():
    labels = torch.zeros(4, dtype=torch.long, device=DEVICE)

    def score(logits, _hidden):
        logits = nn.functional.dropout(logits, 0.5)
        return nn.functional.cross_entropy(logits, labels), logits

    loss, logits = distfuse.jit(WithHead(score).to(DEVICE), strict=True)(data(4, 8))
    torch.testing.assert_close(loss, nn.functional.cross_entropy(logits, labels))
