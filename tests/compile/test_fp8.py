"""`precision="fp8"`: which products take it, and what they then compute."""

import copy
import pickle

import peft
import pytest
import torch
import torch.nn.functional as F

import distfuse
from distfuse.compile import target
from distfuse.hf.unmodified import Adopted
from tests.support import DEVICE, data, distance, leaf, llama, tokens, train_step

WIDE = {"hidden_size": 256, "intermediate_size": 512, "initializer_range": 0.02}
pytestmark = pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9), reason="no FP8")


def linear(inputs=256, outputs=272, dtype=torch.bfloat16, bias=False):
    return torch.nn.Linear(inputs, outputs, bias, DEVICE, dtype)


def rounded(x, dims=1):
    """What is left of a matrix after FP8, written without the compiler's help."""
    x = x.detach().float()
    ranges = x.abs().amax(dims, keepdim=True).clamp(min=1e-20)
    return (x * (torch.tensor(448) / ranges)).to(torch.float8_e4m3fn).double() * ranges / 448


def products_in_fp8(compiled, graph=0):
    stages = distfuse.explain(compiled).graphs[graph].stages
    return [stages[name].count("fp8_matmul(") for name in ("forward", "backward")]


def notes(compiled):
    return "\n".join(note for graph in distfuse.explain(compiled).graphs for note in graph.declined)


def test_forward_and_the_input_gradient_are_rounded_and_the_weights_gradient_is_not(executor):
    layer = distfuse.jit(linear(), precision="fp8")
    x, dy = leaf(24, 256, dtype=torch.bfloat16), data(24, 272).bfloat16()
    (y := layer(x)).backward(dy)
    assert distance(y, rounded(x) @ rounded(layer.weight).T) < 5e-3
    assert distance(x.grad, rounded(dy) @ rounded(layer.weight, (0, 1))) < 5e-3
    assert distance(layer.weight.grad, dy.double().T @ x.double()) < 5e-3
    assert 0.02 < distance(y, F.linear(x, layer.weight)) < 0.06


@pytest.mark.long(but=["*bfloat16"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rows_of_zeros_and_outliers_stay_finite_and_spoil_no_other_row(kernels, dtype):
    layer, x = linear(dtype=dtype, bias=True).requires_grad_(False), data(20, 256, dtype=dtype)
    x[0], x[1, 5], x[2], x[3, 0], layer.weight[7], layer.weight[8, 3] = 0, 2e3, 1e-4, torch.inf, 0, 9
    want = F.linear(x.requires_grad_(), layer.weight, layer.bias)
    got, dy = distfuse.jit(layer, precision="fp8")(x), data(20, 272, dtype=dtype)
    dy[0] = 0
    assert got.dtype == dtype and not got[3].isfinite().any()
    assert max(distance(got[n], want[n]) for n in range(20) if n != 3) < 0.07
    gradients = [torch.autograd.grad(y, x, dy)[0] for y in (got, want)]
    assert not gradients[0][0].any() and distance(*gradients) < 0.07


def test_a_weight_is_rounded_anew_after_any_write():
    layer, x = distfuse.jit(linear().requires_grad_(False), precision="fp8"), data(8, 256).bfloat16()
    before = [layer(x) for _ in range(4)][-1]
    layer.weight.data.mul_(-2)
    torch.testing.assert_close(layer(x), -2 * before, rtol=0, atol=0)


@pytest.mark.long(but=["plain"])
@pytest.mark.parametrize("how", ["plain", "checkpointed", "packed", "full", "autocast"])
def test_a_model_is_close_to_eager_and_keeps_its_weights(how):
    dtype, autocast = (torch.float32, torch.bfloat16) if how == "autocast" else (torch.bfloat16, None)
    eager, batch = llama(dtype, layers=2, lora=how != "full", sizes=WIDE), tokens(3, 90, padded=how == "packed")
    if how == "packed":
        batch["attention_mask"][1:, 30:], batch["labels"][1:, 30:] = 0, -100
    model = distfuse.jit(copy.deepcopy(eager), precision="fp8", strict=True)
    if how == "checkpointed":
        model.gradient_checkpointing_enable()
    want = train_step(eager, batch, autocast)
    for _ in range(4):
        got = train_step(model, batch, autocast)
        assert distance(got[0], want[0]) < 0.01 and 0.02 < distance(got[1], want[1]) < 0.2
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=0, atol=0)
    explained = distfuse.explain(model)
    assert (explained.tokens_computed < explained.tokens_given) == (how == "packed")
    (block,) = (n for n, graph in enumerate(explained.graphs) if "fp8_matmul" in str(graph.stages.values()))
    assert products_in_fp8(model, block) == [4, 7 if how == "checkpointed" else 4]
    forward = explained.graphs[block].stages["forward"].splitlines()
    saved = [line for line in forward if f" {line.split()[0]}," in forward[-1] + ","]
    assert saved and not any("float8" in line for line in saved)


@pytest.mark.long
@pytest.mark.parametrize("adapted", [["q_proj"], ["q_proj", "lm_head"]], ids=["plain", "adapted"])
def test_the_head_keeps_its_precision_when_logits_are_read(adapted):
    base = llama(torch.bfloat16, layers=2, lora=False, sizes=WIDE | {"vocab_size": 512})
    model = distfuse.jit(peft.get_peft_model(base, peft.LoraConfig(target_modules=adapted)), precision="fp8")
    for loss in (lambda x: x.cumsum(1).square(), lambda x: x.softmax(-1).square().sum(-1), lambda x: x[:, -1]):
        loss(model(tokens(2, 40)["input_ids"]).logits.float()).mean().backward()
    rounding = {graph.region for graph in distfuse.explain(model).graphs if "fp8_matmul" in str(graph.stages)}
    assert rounding == {"LlamaDecoderLayer"}


class Routed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.value = linear(256, 256), linear(272, 256)

    def forward(self, x):
        return self.router(x[:, :256]).float().softmax(-1).topk(2).values.sum(-1, keepdim=True) * self.value(x)


class BeforeRouter(torch.nn.Sequential):
    def __init__(self):
        super().__init__(linear(272, 256), torch.nn.SiLU(), linear(256, 256))

    def forward(self, x):
        return super().forward(x).float().softmax(-1).topk(2).values


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.value = linear(272, 1), linear(272, 256)

    def forward(self, x):
        return self.gate(x).sigmoid() * self.value(x)


@pytest.mark.long(but=["router", "adapter"])
@pytest.mark.parametrize(
    ("make", "count", "reason"),
    [
        (Routed, 1, "a router"),
        (BeforeRouter, 1, "a router"),
        (Gated, 1, "sides of 256"),
        (lambda: torch.nn.Sequential(linear(272, 256), linear()), 0, "one of two in a row"),
        (lambda: linear(272, 264), 0, "multiples of 16"),
        (lambda: linear(272, dtype=torch.float32), 0, "use autocast"),
    ],
    ids=["router", "before a router", "gate", "adapter", "odd", "float32"],
)
def test_explain_says_why_a_product_keeps_its_precision(make, count, reason):
    model = distfuse.jit(make().requires_grad_(False), precision="fp8")
    model(leaf(8, 272, dtype=next(model.parameters()).dtype)).sum().backward()
    assert products_in_fp8(model) == [count, count] and reason in notes(model)


def test_verify_gives_each_products_error_on_the_data(kernels, monkeypatch):
    monkeypatch.setenv("DISTFUSE_VERIFY", "1")
    layer, x = distfuse.jit(linear().requires_grad_(False), precision="fp8"), leaf(16, 256, dtype=torch.bfloat16)
    (y := layer(x)).backward(data(16, 272).bfloat16())
    forward, backward = distfuse.explain(layer).graphs[0].errors.values()
    assert forward == pytest.approx(distance(y, x.float() @ layer.weight.float().T), rel=1e-3)
    assert 0.02 < backward < 0.06
    assert f"off by up to {forward:.1%}" in str(distfuse.explain(layer))


def test_a_weight_that_is_no_parameter_is_named():
    project = distfuse.jit(lambda x, weight: x @ weight, precision="fp8")
    project(data(24, 256).bfloat16(), data(256, 256).bfloat16())
    assert "nn.Parameter" in notes(project)


@pytest.mark.parametrize(("outputs", "line"), [(272, "off by up to"), (264, "fp8 has no effect")])
def test_a_command_says_once_what_fp8_did(outputs, line, monkeypatch, capsys):
    monkeypatch.setenv("DISTFUSE_VERIFY", "1")
    layer, adopted = distfuse.jit(linear(256, outputs), precision="fp8"), Adopted(speaks=True)
    adopted.add(layer)
    layer(data(16, 256).bfloat16())
    adopted.report()
    assert line in capsys.readouterr().err
    adopted.report()
    assert not capsys.readouterr().err


def test_an_unknown_precision_and_an_old_gpu_are_refused(monkeypatch):
    with pytest.raises(ValueError, match=r"'fp4'.*pass 'fp8'"):
        distfuse.jit(linear(), precision="fp4")
    monkeypatch.setattr(target, "_gpu", lambda _device: (80, 108, 163 * 1024))
    with pytest.raises(ValueError, match=r"sm_89 or later.*sm_80: leave"):
        target.target_for(torch.device("cuda", 0), fp8=True)


def test_a_pickled_model_keeps_its_precision():
    layer, x = distfuse.jit(linear(), precision="fp8"), data(8, 256).bfloat16()
    assert pickle.loads(pickle.dumps(layer._distfuse_log)).precision == "fp8"
    torch.testing.assert_close(copy.deepcopy(layer)(x), layer(x), rtol=0, atol=0)
