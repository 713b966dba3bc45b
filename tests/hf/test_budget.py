"""A memory budget changes what blocks save, and no result."""

import re

import pytest
import torch

import distfuse
from distfuse.capture import binding, calling
from distfuse.capture.budget import offloading, planner
from distfuse.capture.budget.sizes import read_budget
from distfuse.capture.log import LOG
from distfuse.hf import budget
from tests.support import DEVICE, distance, llama, tokens, train_step

LAYERS = 8


@pytest.fixture(autouse=True)
def without_a_limit(monkeypatch):
    """It would hold for the whole process, and all that other tests have left on a GPU would count."""
    monkeypatch.setattr(budget, "limit_memory", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda *_: 0)
    monkeypatch.setattr(budget, "WORKSPACES", {})


def make():
    return llama(
        layers=LAYERS,
        sizes={"hidden_size": 32, "intermediate_size": 256},
        target_modules=["q_proj", "v_proj"],
        lora_dropout=0.2,
    )


@pytest.fixture(scope="module")
def model():
    return distfuse.jit(make(), strict=True, memory="1GiB")


def padded():
    batch = tokens(4, 96, padded=True)
    batch["attention_mask"][1:, 40:], batch["labels"][1:, 40:] = 0, -100
    return batch


def step_within(model, size, batch):
    vars(model)[LOG].memory = size
    torch.manual_seed(0)
    return *train_step(model, batch), " ".join(distfuse.explain(model).memory)


def least_for(model, batch):
    with pytest.raises(ValueError, match=r"memory is 10 KiB.*for weights.*for activations") as refusal:
        step_within(model, 10 * 1024, batch)
    return read_budget(re.search(r"at least (.*?iB)", str(refusal.value))[1])


@pytest.mark.parametrize("batch", [tokens(4, 96), padded()], ids=["full", "padded"])
@pytest.mark.long(but=["padded"])
def test_every_budget_from_the_least_gives_the_same_results_with_dropout(model, batch):
    least, (want_loss, want, plans) = least_for(model, batch), step_within(model, 2**30, batch)
    assert "blocks 0 to 7 keep all" in plans
    for size in (least * 1.04**n for n in range(24)):
        loss, got, plan = step_within(model, int(size), batch)
        torch.testing.assert_close(loss, want_loss)
        assert distance(got, want) < 1e-5, plan
        plans += plan
    assert all(x in plans for x in ("offload their", "keep their input and attention's", "in chunks"))
    with pytest.raises(ValueError, match="needs at least"):
        step_within(model, int(0.98 * least), batch)


def test_a_bound_step_follows_its_budget(model, monkeypatch):
    batch = tokens(4, 96)
    least = least_for(model, batch)
    first, *_ = [step_within(model, least, batch) for _ in range(6)]
    monkeypatch.setattr(binding, "run_through_guards", None)
    again, roomy = (step_within(model, size, batch) for size in (least, 2**30))
    assert again[2] == first[2] and "recompute" in again[2] and "recompute" not in roomy[2]
    assert distance(again[1], first[1]) < 1e-5 and distance(roomy[1], first[1]) < 1e-4


def test_blocks_save_what_their_plan_says_whatever_the_checkpointing_flag(model, monkeypatch):
    saved, run_forward, batch = [], calling.CompiledGraph.run_forward, padded()

    def noting(graph, args):
        results, kept, sizes = run_forward(graph, args)
        if any(x.op == "attention" for x in graph.program.forward.schedule.graph.values):
            given = {x.untyped_storage().data_ptr() for x in args if torch.is_tensor(x)}
            made = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in (*results, *kept)}
            saved.append(sum(size for address, size in made.items() if address not in given))
        return results, kept, sizes

    monkeypatch.setattr(calling.CompiledGraph, "run_forward", noting)
    for block in model.base_model.model.model.layers:
        monkeypatch.setattr(block, "gradient_checkpointing", True)
    totals = []
    for size in (2**30, int(1.6 * least_for(model, batch))):
        step_within(model, size, batch)
        planned = sum(read_budget(line.rpartition(": ")[2]) for line in distfuse.explain(model).memory[1:])
        totals.append(sum(saved[-LAYERS:]))
        assert totals[-1] == pytest.approx(planned, rel=0.02)
    assert totals[1] < 0.7 * totals[0]


@pytest.mark.parametrize("speed", [2e13, 1e12], ids=["quick", "slow"])
def test_the_first_blocks_offload_all_as_far_as_the_link_has_the_time(model, speed, monkeypatch):
    batch, was_near, had_left = padded(), [], []
    take, fetch = offloading._Parked.take, offloading._Parked.fetch
    want = step_within(model, 2**30, batch)[1]
    monkeypatch.setattr(planner, "link_speed", lambda _: speed)
    monkeypatch.setattr(offloading._Parked, "take", lambda x: was_near.append(x.near is not None) or take(x))
    monkeypatch.setattr(offloading._Parked, "fetch", lambda x: had_left.append(x.near is None) or fetch(x))
    _, got, plan = step_within(model, int(2.2 * least_for(model, batch)), batch)
    print(plan)
    assert distance(got, want) < 1e-5 and ("offload all" in plan) == bool(was_near) == (speed == 2e13)
    assert all(was_near) and any(had_left) == bool(was_near)  # They were back before they were needed.


def test_workspaces_count_until_a_step_has_allocated_them(model, monkeypatch):
    stepped, without = [], least_for(model, padded())
    monkeypatch.setattr(budget, "_stepped", lambda: stepped)
    monkeypatch.setattr(budget, "WORKSPACES", {torch.device(DEVICE).type: 2**26})
    assert least_for(model, padded()) > without + 2**26
    stepped.append(torch.optim.SGD(model.parameters()))
    assert least_for(model, padded()) <= without


def test_offloading_more_than_the_host_has_is_refused(model, monkeypatch):
    least = least_for(model, padded())
    monkeypatch.setattr(budget, "_host_memory", lambda: 2048)
    with pytest.raises(ValueError, match="on the host, which can spare 2 KiB"):
        step_within(model, least, padded())


@pytest.mark.parametrize(
    ("given", "size"),
    [
        ("24GiB", 24 * 2**30),
        (" 1.5 gb", 15 * 10**8),
        ("512Mi", 2**29),
        ("4096", 4096),
        (2e9, 2 * 10**9),
        ("AUTO", "auto"),
    ],
)
def test_a_budget_is_read_as_people_write_it(given, size):
    assert read_budget(given) == size


@pytest.mark.parametrize("given", ["lots", "", "-1GiB", "24,5GiB", "80%", 24, 0.9, True, float("nan"), ["1GiB"]])
def test_what_is_no_size_is_refused_with_an_example(given):
    with pytest.raises(ValueError, match="such as '24GiB'"):
        distfuse.jit(torch.nn.Linear(1, 1), memory=given)


@pytest.mark.parametrize("target", [torch.nn.Linear(1, 1), torch.sin])
def test_a_budget_needs_blocks(target):
    with pytest.raises(ValueError, match="memory= needs a model"):
        distfuse.jit(target, memory="auto")


def test_running_out_of_memory_names_the_option(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("Out of memory.")

    monkeypatch.setattr(calling.Executable, "_first_run", fail)
    with pytest.raises(torch.OutOfMemoryError, match=r"Out of memory.*memory='auto'"):
        distfuse.jit(lambda x: x.cos() + 3)(torch.ones(3, device=DEVICE))
