import math

import pytest
import torch
import torch.nn.functional as F

from distfuse.compile.library import loss as module
from distfuse.compile.library.loss import chunks, linear_cross_entropy, linear_cross_entropy_weight_grads

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PLAIN = {"ignore_index": -100, "smoothing": 0.0, "scale": 1.0, "softcap": 0.0}
EVERYTHING = {"ignore_index": 3, "smoothing": 0.1, "scale": -0.7, "softcap": 2.0}
ALL_GRADS = {"hidden_grad": True, "weight_grad": True, "bias_grad": True}
both_ways = pytest.mark.parametrize("kernels", [False, True])


def make_inputs(tokens=7, classes=45, dtype=torch.float32, extras=False, ignore_index=-100):
    torch.manual_seed(0)
    hidden, weight = torch.randn(tokens, 16).to(DEVICE, dtype), (torch.randn(classes, 16) / 2).to(DEVICE, dtype)
    labels = torch.randint(classes, (tokens + 1,)).to(DEVICE)[1:]  # Not 16-byte aligned, as shifted labels are.
    labels[:1], labels[1::3] = classes - 1, ignore_index
    bias, class_weight = torch.randn(classes).to(DEVICE, dtype), torch.rand(classes).to(DEVICE)
    return hidden, weight, bias if extras else None, labels, class_weight if extras else None


def expected(inputs, options, upstream=1.0):
    *leaves, labels, class_weight = inputs
    leaves = [None if x is None else x.double().requires_grad_() for x in leaves]
    z = options["scale"] * F.linear(*leaves)
    if options["softcap"]:
        z = options["softcap"] * torch.tanh(z / options["softcap"])
    losses = F.cross_entropy(
        z,
        labels,
        None if class_weight is None else class_weight.double(),
        reduction="none",
        ignore_index=options["ignore_index"],
        label_smoothing=options["smoothing"],
    )
    (losses * upstream).sum().backward()
    return [losses.detach(), *(None if x is None else x.grad for x in leaves)]


def assert_close(actual, wanted, dtype=torch.float32):
    tolerance = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}[dtype]
    for a, b in zip(actual, wanted, strict=True):
        assert (a is None) == (b is None)
        if a is not None:
            assert a.shape == b.shape and (a.double() - b).norm() <= tolerance * b.norm()


@both_ways
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize(
    ("options", "extras"), [(PLAIN, False), (EVERYTHING, True), (PLAIN | {"smoothing": 0.2, "scale": 0.5}, False)]
)
def test_losses_and_gradients_match_torch(options, extras, dtype, kernels):
    inputs = make_inputs(dtype=dtype, extras=extras, ignore_index=options["ignore_index"])
    results = linear_cross_entropy(*inputs, **options, **ALL_GRADS, kernels=kernels)
    assert_close(results, expected(inputs, options), dtype)
    wide = torch.promote_types(dtype, torch.float32)
    assert [x.dtype for x in results[:3]] == [wide, dtype, wide]


@both_ways
@pytest.mark.parametrize(("tokens", "classes"), [(0, 5), (1, 1), (3, 16384), (3, 40001), (3, 40008)])
def test_any_size_works(tokens, classes, kernels):
    inputs = make_inputs(tokens, classes, extras=classes > 1)
    assert_close(linear_cross_entropy(*inputs, **PLAIN, **ALL_GRADS, kernels=kernels), expected(inputs, PLAIN))


@both_ways
def test_gradients_accumulate_across_chunks(kernels, monkeypatch):
    monkeypatch.setattr(module, "CHUNK_BYTES", 1)
    monkeypatch.setattr(module, "ROW_TILE", 4)
    monkeypatch.setattr(module, "WORTH_A_SYNC", 0)
    for dtype in (torch.float32, torch.bfloat16):
        inputs = make_inputs(14, dtype=dtype, extras=True, ignore_index=3)
        results = linear_cross_entropy(*inputs, **EVERYTHING, **ALL_GRADS, kernels=kernels)
        assert_close(results, expected(inputs, EVERYTHING), dtype)
        upstream = torch.randn(14, device=DEVICE)
        results = linear_cross_entropy_weight_grads(upstream, *inputs, **EVERYTHING, kernels=kernels)
        assert_close(results, expected(inputs, EVERYTHING, upstream)[2:], dtype)


@both_ways
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_adapter_is_more_columns_of_the_weight(dtype, kernels, monkeypatch):
    monkeypatch.setattr(module, "CHUNK_BYTES", 1)
    monkeypatch.setattr(module, "ROW_TILE", 4)
    monkeypatch.setattr(module, "WORTH_A_SYNC", 0)
    inputs = hidden, whole, *rest = make_inputs(14, dtype=dtype, extras=True, ignore_index=3)
    weight, adapter = (x.contiguous() for x in whole.split([11, 5], 1))
    losses, d_hidden, d_whole, d_bias = expected(inputs, EVERYTHING)
    options = EVERYTHING | ALL_GRADS | {"adapter_grad": True}
    results = linear_cross_entropy(hidden, weight, *rest, adapter, **options, kernels=kernels)
    assert_close(results, [losses, d_hidden, d_whole[:, :11], d_bias, d_whole[:, 11:]], dtype)


def test_many_chunks_lose_no_precision(monkeypatch):
    inputs = make_inputs(128 * 40, dtype=torch.bfloat16)
    whole = linear_cross_entropy(*inputs, **PLAIN, **ALL_GRADS, kernels=False)[2]
    monkeypatch.setattr(module, "CHUNK_BYTES", 1)
    chunked = linear_cross_entropy(*inputs, **PLAIN, **ALL_GRADS, kernels=False)[2]
    assert (chunked - whole).norm() < 1e-4 * whole.norm()


@both_ways
def test_small_fp16_probabilities_keep_their_precision(kernels):
    hidden, weight, *rest = make_inputs(1, 100_000, torch.float16)
    inputs = (hidden, weight / 4, *rest)
    d_weight = linear_cross_entropy(*inputs, **PLAIN, **ALL_GRADS, kernels=kernels)[2]
    torch.testing.assert_close(d_weight.double(), expected(inputs, PLAIN)[2], rtol=3e-3, atol=0)


@both_ways
def test_evaluation_gives_only_losses_and_allows_banned_classes(kernels):
    hidden, weight, bias, labels, _ = make_inputs(extras=True)
    bias[:16] = -math.inf
    inputs = (hidden, weight, bias, labels.where(labels < 0, 20), None)
    results = linear_cross_entropy(*inputs, **PLAIN, **dict.fromkeys(ALL_GRADS, False), kernels=kernels)
    assert_close(results, [expected(inputs, PLAIN)[0], None, None, None])


@both_ways
def test_only_ignored_labels_give_zeros(kernels):
    inputs = make_inputs(extras=True)
    inputs[3].fill_(-100)
    assert not any(x.any() for x in linear_cross_entropy(*inputs, **PLAIN, **ALL_GRADS, kernels=kernels))


@both_ways
def test_unread_labels_are_still_ignored_or_give_nan(kernels, monkeypatch):
    monkeypatch.setattr(module, "_rows_worth_keeping", lambda *_: None)
    inputs = make_inputs(extras=True, ignore_index=3)
    results = linear_cross_entropy(*inputs, **EVERYTHING, **ALL_GRADS, kernels=kernels)
    assert_close(results, expected(inputs, EVERYTHING))
    inputs[3][:3] = torch.tensor([45, -1, 2**32 + 5])
    losses, d_hidden, *_ = linear_cross_entropy(*inputs, **EVERYTHING, **ALL_GRADS, kernels=kernels)
    assert losses.isnan().tolist() == d_hidden.isnan().all(1).tolist() == [True] * 3 + [False] * 4


@pytest.mark.parametrize("after_a_full_batch", [False, True])
def test_a_label_out_of_range_raises_where_the_host_reads_it(after_a_full_batch, monkeypatch):
    monkeypatch.setitem(module._last_batch, "full", after_a_full_batch)
    monkeypatch.setattr(module, "WORTH_A_SYNC", 0)
    inputs = make_inputs()
    inputs[3][2] = 45
    with pytest.raises(IndexError, match="label 45 is out of bounds for 45 classes"):
        linear_cross_entropy(*inputs, **PLAIN, **ALL_GRADS, kernels=True)


def test_ignored_tokens_after_a_full_batch_are_still_ignored(monkeypatch):
    monkeypatch.setattr(module, "WORTH_A_SYNC", 0)
    monkeypatch.setattr(module, "ROW_TILE", 1)
    monkeypatch.setitem(module._last_batch, "full", True)
    inputs = make_inputs()
    for _ in range(2):
        assert_close(linear_cross_entropy(*inputs, **PLAIN, **ALL_GRADS, kernels=True), expected(inputs, PLAIN))
        assert not module._last_batch["full"]


def test_labels_of_the_wrong_length_are_refused():
    hidden, weight, _, labels, _ = make_inputs()
    with pytest.raises(ValueError, match=r"labels in the shape \(7,\)"):
        linear_cross_entropy(hidden, weight, None, labels[:5], None, **PLAIN, **ALL_GRADS, kernels=True)


def test_tokens_are_gathered_only_when_some_are_ignored(monkeypatch):
    monkeypatch.setattr(module, "WORTH_A_SYNC", 0)
    labels, weight = torch.zeros(256, dtype=torch.int64, device=DEVICE), torch.empty(5, 1)
    assert module._labels_reader(labels, weight, -100)() is None
    labels[:200] = -100
    filling = range(72 if DEVICE == "cuda" else 0)  # Up to a whole tile.
    assert module._labels_reader(labels, weight, -100)().tolist() == [*range(200, 256), *filling]


def test_chunks_are_equal_multiples_of_the_tile():
    assert [rows.stop - rows.start for rows in chunks(4200, 2048)] == [1408, 1408, 1384]
    assert chunks(4096, 2048) == [slice(0, 2048), slice(2048, 4096)]


@both_ways
def test_what_the_scratch_memory_held_before_does_not_matter(kernels, monkeypatch):
    torch.manual_seed(0)
    hidden, weight = (torch.randn(n, 128).to(DEVICE, torch.bfloat16) / 4 for n in (20, 100))
    inputs = hidden, weight, None, torch.arange(20, device=DEVICE), None
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **kw: torch.Tensor.new_zeros(*args, **kw) / 0)
    results = linear_cross_entropy(*inputs, **PLAIN, **ALL_GRADS, kernels=kernels)
    assert_close(results, expected(inputs, PLAIN), torch.bfloat16)
