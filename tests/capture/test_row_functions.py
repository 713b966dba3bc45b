"""Whatever works row by row on lazy logits, and then reduces, runs in chunks with the head."""

import functools
import math
import random
import re
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import distfuse
from distfuse.capture.heads import LazyHead, compile_on_rows
from distfuse.capture.log import LOG, CompileLog
from distfuse.capture.patterns import cross_entropy
from distfuse.compile.library import loss as loss_module
from distfuse.compile.pipeline import generate
from distfuse.compile.runtime.building import start_building, wait_for
from distfuse.compile.target import Target
from distfuse.hf import trl_losses
from distfuse.kernels.binary import disassemble
from distfuse.mesh import chunks
from distfuse.mesh.chunks import evaluate
from tests.support import DEVICE, TOLERANCE, distance

ROWS, LENGTH, CLASSES = 3, 50, 97


@pytest.fixture(autouse=True)
def products(monkeypatch):
    """Chunks have 128 rows at most. Gives the number of rows in each one's product."""
    monkeypatch.setattr(loss_module, "CHUNK_BYTES", 1)
    seen = []
    monkeypatch.setattr(chunks, "evaluate", lambda parts: seen.append(len(parts[0].hidden)) or evaluate(parts))
    return seen


def outcome(loss, head, dtype=torch.float32, trained=True, autocast=None, shape=(ROWS, LENGTH)):
    """The loss's results and all gradients. `head(layer, hidden)` gives the logits."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        student, teacher = torch.nn.Linear(32, CLASSES).to(dtype), torch.nn.Linear(16, CLASSES).to(dtype)
        hidden, other = (3 * torch.randn(*shape, size, dtype=dtype) for size in (32, 16))
        given = SimpleNamespace(ids=torch.randint(CLASSES, shape), mask=torch.rand(shape) < 0.9)
        given.heat, given.each, given.bias = torch.tensor(0.7), torch.rand(*shape, 1) + 1, torch.rand(CLASSES)
    given.labels = given.ids.masked_fill(~given.mask, -100)
    leaves = [hidden, given.heat, given.each, given.bias, *student.requires_grad_(trained).parameters()]
    leaves = [x.requires_grad_() for x in leaves[: None if trained else 4]]
    with torch.autocast(DEVICE, autocast, enabled=autocast is not None):
        with torch.no_grad():
            given.teacher = head(teacher, other)
        results = loss(head(student, hidden), given)
    results = list(results) if isinstance(results, tuple) else [results]
    roots = [x for x in results if x.requires_grad]
    upstream = [torch.randn(x.shape, device=DEVICE).to(x.dtype) for x in roots]
    return [*results, *(torch.autograd.grad(roots, leaves, upstream, allow_unused=True) if roots else ())]


def assert_as_eager(loss, log=None, tolerance=TOLERANCE[torch.float32], **options):
    log = log or CompileLog(strict=True)
    got, want = (outcome(loss, head, **options) for head in (LazyHead(log), lambda layer, x: layer(x)))
    for a, b in zip(got, want, strict=True):
        if b is None or not b.is_floating_point():
            torch.testing.assert_close(a, b)
        else:
            assert (type(a), a.shape, a.dtype, a.requires_grad) == (torch.Tensor, b.shape, b.dtype, b.requires_grad)
            assert (a - b).float().norm() <= tolerance * max(b.float().norm(), 1e-2)
    return distfuse.explain(SimpleNamespace(**{LOG: log}))


@pytest.mark.parametrize("share", [0.4, 1.1], ids=["some rows", "all rows"])
def test_rows_of_zeros_need_no_product(share, monkeypatch):
    multiplied, multiply = [], chunks._multiplied
    monkeypatch.setattr(
        chunks, "_multiplied", lambda x, w, *r: multiplied.append(len(x) * (w is not None)) or multiply(x, w, *r)
    )
    monkeypatch.setattr(chunks, "WORTH_A_SYNC", 0)
    monkeypatch.setattr(chunks, "ROW_TILE", 1)
    padding, ids = (
        torch.rand(ROWS, LENGTH, 1, device=DEVICE) < share,
        torch.randint(CLASSES, (ROWS, LENGTH), device=DEVICE),
    )
    layer, hidden = (
        torch.nn.Linear(32, CLASSES, bias=False, device=DEVICE),
        torch.randn(ROWS, LENGTH, 32, device=DEVICE),
    )
    leaves = [layer.weight, hidden.requires_grad_(), shift := torch.randn(CLASSES, device=DEVICE).requires_grad_()]

    def scores(logits):
        scored = picked(logits.masked_fill(padding, 0) + shift, SimpleNamespace(ids=ids))
        rows = sum(multiplied)
        return rows, [scored, *torch.autograd.grad(scored, leaves, ids[:, 1:] / CLASSES)]

    rows, got = scores(LazyHead(CompileLog(strict=True))(layer, hidden))
    assert rows == max(int((~padding[:, :-1]).sum()), 1)
    torch.testing.assert_close(got, scores(layer(hidden))[1], atol=1e-4, rtol=1e-4)


def picked(x, given):
    return (x[:, :-1].float() / 0.7).log_softmax(-1).gather(-1, given.ids[:, 1:, None])[..., 0]


def jsd(x, given):
    ours, theirs = F.log_softmax(x / 2, -1), F.log_softmax(given.teacher / 2, -1)
    mixed = torch.logaddexp(ours + math.log(0.7), theirs + math.log(0.3))
    terms = (F.kl_div(mixed, side, log_target=True, reduction="none") for side in (ours, theirs))
    return (0.7 * next(terms) + 0.3 * next(terms))[given.mask].sum() / given.mask.sum()


def mixture(x, given):
    """As trl's GKD spells its divergence."""
    ours, theirs = x.log_softmax(-1), given.teacher.log_softmax(-1)
    mixed = torch.logsumexp(torch.stack([ours + math.log(0.7), theirs + math.log(0.3)]), dim=0)
    divergence = F.kl_div(mixed, ours, log_target=True, reduction="none")[given.mask].sum()
    return divergence, torch.special.logsumexp(2 * mixed, -1)


def several(x, given):
    entropy = x.logsumexp(-1) - (x.softmax(-1) * x).sum(-1)
    loss = F.cross_entropy(x.flatten(0, 1), given.labels.flatten()) + 1e-2 * x.logsumexp(-1).square().mean()
    return loss - 0.1 * entropy.mean(), x.argmax(-1) == given.ids


def written_afterwards(x, given):
    each = given.each.detach().clone()
    shifted = x + each
    each.zero_()
    return shifted.logsumexp(-1)


def rows(x):
    return x.flatten(0, 1)


LOSSES = {
    "log-probabilities": lambda x, given: x.float().log_softmax(-1).gather(-1, given.ids[..., None]),
    "picked": picked,
    "jsd": jsd,
    "mixture": mixture,
    "distances": lambda x, given: (F.mse_loss(x, given.teacher), F.l1_loss(x, given.teacher, reduction="sum")),
    "robust distances": lambda x, given: (
        F.smooth_l1_loss(x, given.teacher, beta=0.5),
        F.huber_loss(x, given.teacher, delta=2.0),
    ),
    "several": several,
    "learnt operands": lambda x, given: (x / given.heat * given.each + given.bias).logsumexp(-1, keepdim=True),
    "rows filled": lambda x, given: F.cross_entropy(x.masked_fill(~given.mask[..., None], 0).mT, given.labels),
    "classes filled": lambda x, given: x.masked_fill(given.bias < 0.2, -math.inf).softmax(-1).amax(-1),
    "kl": lambda x, given: F.kl_div(x.log_softmax(-1), given.teacher.softmax(-1), reduction="batchmean"),
    "kl to logits in memory": lambda x, given: F.kl_div(
        x.log_softmax(-1), given.teacher.softmax(-1).clone(), reduction="sum"
    ),
    "soft targets": lambda x, given: F.cross_entropy(rows(x), rows(given.teacher).softmax(-1), label_smoothing=0.1),
    "nll": lambda x, given: F.nll_loss(rows(x.log_softmax(2)), given.labels.flatten(), given.bias.detach()),
    "nll turned": lambda x, given: F.nll_loss(x.log_softmax(-1).transpose(1, 2), given.labels, reduction="none"),
    "indexed": lambda x, given: rows(x).log_softmax(1)[torch.arange(150, device=DEVICE), given.ids.flatten() - 5],
    "taken": lambda x, given: torch.take_along_dim(x.sigmoid(), given.ids[..., None], -1),
    "gathered at the teacher's best": lambda x, given: x.log_softmax(-1).gather(2, given.teacher.topk(4).indices),
    "halves": lambda x, given: tuple(half.mean() for half in x.chunk(2)),
    "sequences": lambda x, given: torch.stack([row.logsumexp(-1) for row in x]),
    "by index": lambda x, given: x[[2, 0, 2], 1:].exp().sum((1, 2)),
    "some classes": lambda x, given: x[..., 3:40].log_softmax(-1).mean(-1),
    "max": lambda x, given: (*x.max(-1), x.detach().max(), x.min(dim=2, keepdim=True).values),
    "centred": lambda x, given: (x - x.mean(-1, keepdim=True)).square().sum(-1) + x.var(-1),
    "partly detached": lambda x, given: (x.softmax(-1).detach() * x.log_softmax(-1)).sum(-1) * x.amax(-1),
    "where": lambda x, given: torch.where(x > 0, x, 0.1 * x).clamp(max=2).pow(3).sum(dtype=torch.float64),
    "counts": lambda x, given: ((x > 1).sum(-1), x.isnan().any(), (x > given.teacher).float().mean()),
    "sorted mass": lambda x, given: (x.softmax(-1).cumsum(-1) - given.teacher.softmax(-1).cumsum(-1)).abs().sum(-1),
    "numpy's names": lambda x, given: x.gather(axis=-1, index=given.ids[..., None]) - x.sum(axis=2, keepdims=True),
    "a distribution": lambda x, given: torch.distributions.Categorical(logits=x, validate_args=False).entropy(),
    "written afterwards": written_afterwards,
    "checkpointed": lambda x, given: checkpoint(picked, x, given, use_reentrant=False),
}


@pytest.mark.long(
    but=[
        "picked-*",
        "jsd-frozen",
        "mixture-frozen",
        "distances-frozen",
        "several-frozen",
        "learnt operands-trained",
        "rows filled-trained",
    ]
)
@pytest.mark.parametrize("head", ["frozen", "trained"])
@pytest.mark.parametrize("name", LOSSES)
def test_it_has_eagers_results_and_gradients_and_never_all_logits(name, head, products):
    explained = assert_as_eager(LOSSES[name], trained=head == "trained")
    assert products and max(products) <= 128
    assert not explained.declined and not explained.graph_breaks
    assert {fallback.name for fallback in explained.fallbacks} <= {"aten.topk.default", "aten.cumsum.default"}
    assert ("the head" in [graph.region for graph in explained.graphs]) == (name == "kl to logits in memory")


@pytest.mark.long(but=["picked-bf16"])
@pytest.mark.parametrize("precision", ["bf16", "fp16", "autocast"])
@pytest.mark.parametrize("name", ["picked", "jsd", "several", "rows filled", "kl", "distances"])
def test_its_kernels_agree_with_eager_in_half_precision(name, precision, kernels):
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    options = {"autocast": dtype} if precision == "autocast" else {"dtype": dtype}

    def loss(x, given):  # Eager would round each term of a divergence, and be the further from the truth.
        given.teacher = given.teacher.float() if name == "jsd" else given.teacher
        return LOSSES[name](x.float() if name == "jsd" else x, given)

    explained = assert_as_eager(loss, tolerance=TOLERANCE[dtype], trained=name == "jsd", **options)
    assert explained.fusions and not explained.declined and not explained.fallbacks


@pytest.mark.parametrize(("trained", "passes"), [(False, 1), (True, 2)])
def test_a_frozen_head_makes_its_logits_once(trained, passes, products):
    outcome(lambda x, given: (x.exp() * x[:]).view(-1, CLASSES).sum(-1), LazyHead(CompileLog()), trained=trained)
    assert products == [128, 22] * passes


def test_sizes_and_numbers_that_change_compile_nothing_further():
    head, counts = LazyHead(log := CompileLog(strict=True)), []
    for step in range(1, 6):

        def loss(x, given, heat=1 + step / 10):
            return (x / heat).log_softmax(-1).gather(-1, given.ids[..., None])

        got, want = (outcome(loss, f, shape=(step + 1, 40)) for f in (head, lambda layer, x: layer(x)))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
        counts.append(len(log.compilations))
    assert counts == [1, 2, 2, 2, 2]


def like(x, *shape):
    return torch.randn(shape, device=DEVICE).to(x.dtype)


def without_gradients(x, _other):
    with torch.no_grad():
        return x * 2


STEPS = [
    *(lambda x, _, f=f: f(x) for f in (torch.tanh, torch.Tensor.detach, torch.Tensor.contiguous, torch.Tensor.double)),
    lambda x, _: x / 3,
    lambda x, _: 1 - x,
    lambda x, _: x.log_softmax(-1),
    lambda x, _: x.softmax(x.dim() - 1),
    lambda x, _: x[..., 1:, :],
    lambda x, _: x[..., ::2],
    lambda x, _: x[:1],
    lambda x, _: x[0] if x.dim() > 2 and len(x) else x[None],
    lambda x, _: x.flatten(0, -2),
    lambda x, _: x[like(x, *x.shape[:-1]) > -1],
    lambda x, _: x[..., torch.arange(x.shape[-2], device=DEVICE).flip(0), :],
    lambda x, _: x.split(2)[-1],
    lambda x, _: x.mT.mT,
    lambda x, _: x + like(x, x.shape[-1]),
    lambda x, _: x * like(x, x.shape[-2], 1),
    lambda x, _: like(x, *x.shape) - x,
    lambda x, _: x.masked_fill(like(x, *x.shape[:-1], 1) > 0, 0),
    lambda x, _: x - x.mean(-1, keepdim=True),
    lambda x, _: (x * 1).mul_(2),
    without_gradients,
    lambda x, other: torch.stack([x, other.to(x.dtype) if x.shape == other.shape else -x]).logsumexp(0),
    lambda x, _: torch.stack([x, x / 2]),
    *[lambda x, other: x * other.sigmoid() if x.shape == other.shape else x] * 4,
]
ENDS = [
    lambda x: x.sum(-1),
    lambda x: x.logsumexp((0, -1), keepdim=True),
    lambda x: x.gather(-1, torch.randint(x.shape[-1], (*x.shape[:-1], 1), device=DEVICE)),
    lambda x: F.cross_entropy(x.flatten(0, -2), torch.randint(x.shape[-1], (x.shape[:-1].numel(),), device=DEVICE)),
    lambda x: x.clone(),
]


class Uncompiled(LazyHead):
    def __init__(self):
        super().__init__(CompileLog())
        self._project = evaluate
        self._loss = lambda parts, steps, target, options: F.cross_entropy(evaluate(parts, steps), target, **options)

    def compiled(self, _program):
        return None


@pytest.mark.long(but=["0"])
@pytest.mark.parametrize("first", range(0, 1500, 30))
def test_random_programs_on_them_agree_with_eager(first):
    def loss(x, given):
        choose, made = random.Random(seed).choice, [x, x, given.teacher]
        for _ in range(7):
            if (step := choose(STEPS)(choose(made[-3:]), choose(made))).numel():
                made.append(step)
        return tuple(choose(ENDS)(x) for x in (made[-1], choose(made), choose(made)))

    def without_bias(head):
        return lambda layer, x: head(layer if seed % 3 else setattr(layer, "bias", None) or layer, x)

    for seed in range(first, first + 30):
        heads = map(without_bias, (Uncompiled(), lambda layer, x: layer(x)))
        got, want = (outcome(loss, head, trained=seed % 2 == 0) for head in heads)
        for a, b in zip(got, want, strict=True):
            assert a is b is None or (a - b).norm() <= 1e-3 * max(b.norm(), 1), seed


WHOLE = {
    "sort": lambda x, given: x.sort(-1).values.mean(),
    "mean": lambda x, given: x.mean(1).sum(),
    "_softmax": lambda x, given: x.softmax(1).amax(-1),
    "div_": lambda x, given: (x + 1).div_(2).logsumexp(-1),
    "mul": lambda x, given: (x * given.teacher[:1]).sum(-1),
    "gather": lambda x, given: x.gather(1, given.ids[..., None] % LENGTH),
    "sum": lambda x, given: torch.stack([x, given.teacher]).sum(-1),
    "clone": lambda x, given: torch.stack([x, 2 * x, given.teacher]).logsumexp(0).clone(),
    "amax": lambda x, given: x.clamp(max=1).amax((1, 2)),
}


@pytest.mark.parametrize("op", WHOLE)
def test_what_cannot_run_in_chunks_is_computed_whole_and_named(op):
    (note,) = assert_as_eager(WHOLE[op]).declined
    assert f"`{op}` read them" in note


def test_an_operand_that_gets_another_history_keeps_its_first_one():
    def loss(x, given):
        each = given.each * 2
        shifted = x + each
        each.mul_(given.heat)
        return shifted.logsumexp(-1)

    (note,) = assert_as_eager(loss).declined
    assert "has been written to" in note


@pytest.mark.parametrize("how", ["hook", "retain", "grad"])
def test_asking_too_late_for_the_gradient_of_the_logits_is_refused_with_the_cure(how):
    def loss(x, given, cured=False):
        if cured:
            x.retain_grad()
        total = (2 * x).logsumexp(-1).sum()
        if how == "grad":
            return torch.autograd.grad(total, x)[0]
        x.register_hook(torch.neg) if how == "hook" else x.retain_grad()
        return total

    with pytest.raises(RuntimeError, match=r"retain_grad\(\) before"):
        outcome(loss, LazyHead(CompileLog()))
    assert_as_eager(functools.partial(loss, cured=True))


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("compiler", [distfuse.jit, functools.partial(torch.compile, backend="aot_eager")])
def test_a_loss_that_is_compiled_by_itself_is_right(compiler):
    compiled = compiler(picked)
    got, want = outcome(compiled, LazyHead(CompileLog())), outcome(picked, lambda layer, x: layer(x))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("name", ["picked", "jsd", "scores", "divergence"])
def test_one_kernel_each_way_compiles_for_sm_90_and_stores_only_the_gradient(name, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "CLASSES", 128256)
    head = LazyHead(log := CompileLog(strict=True))
    if name in LOSSES:
        outcome(LOSSES[name], head, torch.bfloat16, trained=False, shape=(2, 3))
    else:
        ours = [x.requires_grad_(x.dim() == 2 and len(x) == 5) for x in real_head()]
        if name == "scores":
            outputs = "log_probs", "entropy", "mean_logits", "is_top1"
            labels = torch.arange(5, device=DEVICE)
            trl_losses.token_scores(head, None, *ours, None, labels, 0.7, 0, None, 1.0, outputs, None, None)
        else:
            trl_losses.divergence(head, None, *ours, None, *real_head(), None, 0.5, 2.0, 1.0, None, 1.0, None)
    ((graph,),) = (compilation.graphs for compilation in log.compilations)
    for plan, wide in ((graph.forward.plan, 0), (graph.backward.plan, 1)):
        (binary,) = wait_for(start_building(list(plan.kernels.values()), Target("triton", arch=90)))
        assert not binary.spills and re.search(r"LDG\.E[\w.]*\.128", disassemble(binary))
        written = [x for launch in plan.kernels for fusion in launch for x in fusion.written]
        assert sum(128256 in x.shape for x in written) == wide
    assert "is_donated" in generate(graph.backward.plan.schedule, Target("triton", arch=90)).launcher


def in_two_graphs(x):
    first = x.square().sum(1)
    torch._dynamo.graph_break()
    return first + x.sin().sum(1)


SPARING = {
    "row by row": (lambda x: x.logsumexp(1), True),
    "mirrored": (lambda x: (x.flip(1).sin() * x).sum(1), False),
    "read by two graphs": (in_two_graphs, False),
}


@pytest.mark.long(but=["row by row", "mirrored"])
@pytest.mark.parametrize("name", SPARING)
def test_a_chunks_gradient_takes_the_place_of_logits_that_nothing_reads_again(name, kernels):
    (function, in_place), addresses = SPARING[name], []
    compiled = compile_on_rows(lambda logits, *_: (function(logits[0]),), name, CompileLog())

    def watched(logits, *rest):
        addresses.append(logits[0].data_ptr())
        logits[0].register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
        return compiled(logits, *rest)

    hidden, weight = torch.randn(2, 4, device=DEVICE, requires_grad=True), torch.randn(2**17, 4, device=DEVICE) / 4
    source = chunks.Source([chunks.Product(hidden, weight, None, torch.float32)], len(weight))
    results = chunks.map_rows(watched, [source], [], [])[0], function(hidden @ weight.T)
    got, want = (torch.autograd.grad(x.sum(), hidden)[0] for x in results)
    assert distance(got, want) < TOLERANCE[torch.float32]
    assert (addresses[0] == addresses[1]) == in_place


def real_head():
    return [torch.randn(rows, 8, dtype=torch.bfloat16, device=DEVICE) for rows in (5, 128256)]


@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU, the error ends the process")
@pytest.mark.parametrize("wrong", [-1, CLASSES])
def test_an_index_out_of_range_is_refused(wrong):
    with pytest.raises(RuntimeError, match="out of bounds"):
        outcome(lambda x, given: x.gather(-1, given.ids[..., None] * 0 + wrong), LazyHead(CompileLog()))


@pytest.mark.long(but=["one row"])
@pytest.mark.parametrize("shape", [(1, 1), (129, 1), (0, 5)], ids=["one row", "a last chunk of one", "none"])
def test_few_rows_are_like_many(shape):
    def loss(x, given):
        return (x * given.each + given.bias).gather(-1, torch.stack([given.ids] * 2, -1)).sum()

    assert_as_eager(loss, shape=shape)


def test_picked_log_probabilities_take_one_read_of_the_heads_own_logits(monkeypatch):
    monkeypatch.setattr(cross_entropy, "LONGEST_HELD_ROW", 16)
    (graph,) = assert_as_eager(LOSSES["log-probabilities"], tolerance=2e-2, dtype=torch.bfloat16).graphs
    assert "softmax_statistics" in graph.stages["forward"]
    assert not re.search(rf"float32\[.*{CLASSES}\]", graph.stages["forward"])
