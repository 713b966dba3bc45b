"""Nothing piles up from step to step, and running out of memory leaves a model that still trains."""

import contextlib
import copy
import gc
import itertools

import pytest
import torch

import distfuse
from distfuse.capture import calling, replay
from distfuse.compile.runtime import tuning
from distfuse.compile.runtime.executable import Executable
from tests.replaying import allow_replays
from tests.support import DEVICE, FEW_ADAPTERS, assert_as_eager, distance, leaf, llama, tokens, train_step


class Shortage:
    """Raises as the allocator would, at one of the next launches of generated kernels."""

    def __init__(self):
        self.launches_left = None

    def before(self, kernel):
        def launch(*arguments):
            if self.launches_left is not None:
                self.launches_left -= 1
                if self.launches_left < 0:
                    self.launches_left = None
                    raise torch.OutOfMemoryError("injected")
            kernel(*arguments)

        return launch


@pytest.fixture(scope="module")
def shortage():
    shortage, kernels = Shortage(), Executable.kernels
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Executable, "kernels", lambda self: list(map(shortage.before, kernels(self))))
        yield shortage


@pytest.fixture(scope="module")
def trained(shortage):
    eager = llama(layers=2, **FEW_ADAPTERS)
    return eager, distfuse.jit(copy.deepcopy(eager), strict=True)


@pytest.fixture
def models(trained, monkeypatch):
    """An eager model and a compiled one, whose graphs take any length."""
    allow_replays(monkeypatch)
    for length in (21, 22):
        train_step(trained[1], tokens(length=length))
    return trained


def assert_trains(models, length):
    """For long enough to capture and replay."""
    for seed in range(5):
        assert distance(*(train_step(model, tokens(length=length, seed=seed))[1] for model in models)) < 1e-4


def count(kind=None):
    return sum(kind is None or type(thing) is kind for thing in gc.get_objects())


@contextlib.contextmanager
def without_collector():
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@pytest.mark.long
def test_steps_of_ever_new_lengths_leave_no_objects_behind(models):
    def count_after(lengths):
        for length in [*lengths, 9]:  # A new length drops all CUDA graphs.
            train_step(models[1], tokens(length=length))
        gc.collect()
        return count(torch.Tensor), count()

    tensors, objects = count_after([*[10] * 5, 11, 12])
    later_tensors, later_objects = count_after([*range(15, 55), *[55] * 5, *[56] * 5])
    assert later_tensors == tensors and later_objects - objects < 25  # One for each step would be 51.


@pytest.mark.long(but=["backward-9"])
@pytest.mark.parametrize(("direction", "launches"), [("forward", 9), ("backward", 1), ("backward", 9)])
def test_a_failed_step_frees_its_tensors_at_once_and_a_smaller_one_works(models, shortage, direction, launches):
    model = models[1]

    def fail():
        shortage.launches_left = launches if direction == "forward" else None
        try:
            loss = model(**tokens(length=40)).loss
            shortage.launches_left = launches
            with torch.autograd.set_multithreading_enabled(False):  # A GPU's thread lets go only after it has raised.
                loss.backward()
        except torch.OutOfMemoryError:
            return True

    model.zero_grad()
    with without_collector():
        before = count(torch.Tensor)
        assert fail()
        model.zero_grad()
        assert count(torch.Tensor) <= before
    assert torch.is_grad_enabled()
    assert_trains(models, 30)


@pytest.mark.parametrize("number", [0, 1], ids=["forward", "backward"])
def test_a_smaller_step_works_after_memory_ran_out_in_a_capture(models, shortage, number, monkeypatch):
    capture, numbers = replay.Pool.capturing, itertools.count()

    def failing(*arguments):
        shortage.launches_left = 1 if next(numbers) == number else None
        return capture(*arguments)

    monkeypatch.setattr(replay.Pool, "capturing", failing)
    assert_trains(models, 40 + number)
    tried = next(numbers)
    assert tried > number and shortage.launches_left is None
    assert_trains(models, 30)


def test_a_step_goes_on_when_memory_runs_out_in_tuning_and_no_choice_is_kept(shortage, kernels, monkeypatch):
    timed = []

    def timer(candidate, *given):
        timed.append(candidate)
        shortage.launches_left = 0
        for launch in tuning._alone(candidate, *given):
            launch()

    def function(x, down, up):
        return (x + x @ down @ up).tanh() @ down

    def arguments():
        return tuple(leaf(*shape, dtype=torch.bfloat16, scale=0.1) for shape in ((100, 160), (160, 8), (8, 160)))

    monkeypatch.setattr(tuning, "FEWEST_BYTES", 2**14)
    monkeypatch.setattr(calling, "tuned", lambda *arguments: tuning.tuned(*arguments, timer))
    for _ in range(2):
        timed.clear()
        with pytest.warns(UserWarning, match="out of memory while tuning"):
            assert_as_eager(function, arguments)
        assert timed


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("too_long", [704, 2048])
def test_a_batch_that_fits_a_real_gpu_still_does_after_one_that_did_not(too_long):
    sizes = {"hidden_size": 512, "intermediate_size": 2048}
    # Changing sizes would have it packed, and any two attention kernels give this model's gradients 8% apart.
    model = distfuse.jit(llama(torch.bfloat16, layers=8, sizes=sizes), strict=True, padding="compute")
    fitting = tokens(rows=32, length=512)
    for batch in (tokens(rows=30, length=500), fitting):
        train_step(model, batch)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    _, want = train_step(model, fitting)
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(1.05 * torch.cuda.max_memory_reserved() / total)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            # Just too large, where the buffers of the failed batch would be reused for the next; or far too large.
            train_step(model, tokens(rows=32, length=too_long))
        assert distance(train_step(model, fitting)[1], want) < 3e-2
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
