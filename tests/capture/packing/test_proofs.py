"""A step is packed if its blocks treat each token by itself and its loss ignores the rest. Near misses are not."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import distfuse
from tests.support import DEVICE, distance, gradients_of


class Block(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.mix, self.linear = mix, nn.Linear(16, 16)

    def forward(self, x, mask):
        return x + self.mix(self.linear(x), mask)


class Model(nn.Module):
    def __init__(self, mix, finish, start):
        super().__init__()
        self.embedding, self.head, self.finish, self.start = nn.Embedding(50, 16), nn.Linear(16, 50), finish, start
        self.blocks = nn.ModuleList([Block(mix), Block(mix)])

    def get_output_embeddings(self):
        return self.head

    def forward(self, input_ids, attention_mask, labels):
        at = torch.arange(input_ids.shape[1], device=input_ids.device)
        x, mask = self.start(self.embedding(input_ids)), (at[:, None] >= at) & attention_mask[:, None, None]
        for block in self.blocks:
            x = block(x, mask)
        return F.cross_entropy(self.head(self.finish(x))[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def attend(x, mask, **options):
    return F.scaled_dot_product_attention(*[x[:, None]] * 3, mask, **options)[:, 0]


class WithBalancingLoss(torch.autograd.Function):
    @staticmethod
    def forward(_ctx, x, _loss):
        return x.clone()

    @staticmethod
    def backward(_ctx, grad):
        return grad, grad.new_full((), 1e-3)


def run(mix=attend, finish=torch.tanh, start=torch.clone):
    """Checks two batches against eager. Gives the tokens computed in the second, and why no fewer were."""
    torch.manual_seed(0)
    eager = Model(mix, finish, start).to(DEVICE)
    model = distfuse.jit(copy.deepcopy(eager), strict=True)
    ids = torch.randint(50, (4, 96), device=DEVICE)
    ids[1, :40] = ids[0, :40]
    real = torch.arange(96, device=DEVICE) < torch.tensor([96, 57, 9, 9], device=DEVICE)[:, None]
    for _ in range(2):
        before, losses = distfuse.explain(model).tokens_computed, []
        for each in (eager, model):
            each.zero_grad()
            losses.append(each(ids, real, ids.where(real, -100)))
            losses[-1].backward()
        torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-5)
        assert distance(gradients_of(model), gradients_of(eager)) < 1e-4
    explained = distfuse.explain(model)
    return explained.tokens_computed - before, " ".join(explained.declined)


TOKENWISE = {
    "attention": attend,
    "a lookup in each token's own row": lambda x, mask: x.gather(2, x.argsort(2)) + attend(x.cumsum(2), mask),
    "rows and tokens flattened": lambda x, mask: attend(x.flatten(0, 1).softmax(1).view_as(x), mask),
}


@pytest.mark.long(but=["attention"])
@pytest.mark.parametrize("name", TOKENWISE)
def test_dead_tokens_and_shared_prefixes_are_left_out(name):
    assert run(TOKENWISE[name]) == (128, "")  # 95 + 16 + 8 + 8, rounded up.


MIXING = {
    "a mean over tokens": (lambda x, mask: attend(x - x.mean(1, keepdim=True), mask), "may mix tokens"),
    "a sum over the batch": (lambda x, mask: attend(x + x.sum((0, 1)) / 300, mask), "may mix tokens"),
    "a shift": (lambda x, mask: attend(x.roll(1, 1), mask), "may mix tokens"),
    "rows reversed": (lambda x, mask: attend(x.flip(0), mask), "may mix tokens"),
    "a running sum": (lambda x, mask: attend(x.cumsum(1) / 9, mask), "cumsum"),
    "a convolution": (lambda x, mask: attend(F.avg_pool1d(x.mT, 3, 1, 1).mT, mask), "may mix tokens"),
    "its own positions": (lambda x, mask: attend(x, mask) * torch.arange(x.shape[1]).to(x)[:, None].cos(), "iota"),
    "its length": (lambda x, mask: attend(x, mask) / x.shape[1], "may mix tokens"),
    "a reshape across tokens": (lambda x, mask: attend(x.mT.reshape(x.shape), mask), "may mix tokens"),
    "another mask": (lambda x, mask: attend(x, mask.mT), "under just the mask"),
    "no mask": (lambda x, mask: attend(x, None, is_causal=True), "does not read the mask"),
    "a balancing loss": (lambda x, mask: WithBalancingLoss.apply(attend(x, mask), x.square().sum()), "of its own"),
}


@pytest.mark.long(but=["a shift", "its own positions", "a balancing loss"])
@pytest.mark.parametrize("name", MIXING)
def test_a_block_that_mixes_tokens_is_not_packed(name):
    computed, why = run(MIXING[name][0])
    assert computed == 4 * 96
    assert MIXING[name][1] in why


def mix_in_place(x):
    copied = x.clone()
    copied.add_(x.flip(1))
    return copied


@pytest.mark.long(but=["mean"])
@pytest.mark.parametrize(
    "finish",
    [lambda x: x - x.mean(1, keepdim=True), lambda x: x.flip(1), lambda x: x.cumsum(1), mix_in_place],
    ids=["mean", "flip", "sum", "in place"],
)
def test_all_tokens_are_computed_if_the_code_after_the_blocks_mixes_them(finish):
    assert run(finish=finish)[0] == 4 * 96


@pytest.mark.long(but=["values"])
@pytest.mark.parametrize(
    "start",
    [lambda x: x + torch.arange(x.shape[0]).to(x)[:, None, None], lambda x: x + (x - x.detach()).flip(0)],
    ids=["values", "gradients"],
)
def test_equal_tokens_stay_apart_if_the_code_before_the_blocks_tells_them_apart(start):
    assert run(start=start)[0] == 192  # 95 + 56 + 8 + 8, rounded up.
