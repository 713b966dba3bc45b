"""Plans are found by content, and a damaged or foreign entry is never run."""

import ast
import dataclasses
import io
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import distfuse
from distfuse.capture import backend
from distfuse.capture.log import LOG
from distfuse.compile import cache
from distfuse.compile.errors import Unsupported
from distfuse.compile.ops import Foreign
from distfuse.compile.runtime.building import build, wait_for
from distfuse.compile.target import Target
from tests.support import DEVICE, data, leaf


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTFUSE_CACHE_DIR", str(tmp_path))
    cache._memory.clear()
    return tmp_path / "plans-v2"


def was_cached(factor=2.5, dtype=torch.float32):
    compiled, x = distfuse.jit(lambda x: x.exp() * factor, strict=True), data(5, dtype=dtype)
    torch.testing.assert_close(compiled(x), x.exp() * factor)
    assert distfuse.explain(compiled).compilations == 1
    return distfuse.explain(compiled).graphs[0].cached


def test_the_same_content_is_found_in_memory_and_on_disk_and_other_content_is_not(folder):
    assert [was_cached(), was_cached(), was_cached(3.5), was_cached(dtype=torch.float64)] == [False, True, False, False]
    cache._memory.clear()
    assert was_cached()


@pytest.mark.parametrize("damage", [lambda own, _: own[:-9], lambda own, _: b"", lambda _, other: other])
def test_a_cut_off_or_swapped_entry_is_rebuilt(folder, damage):
    was_cached()
    (entry,) = folder.iterdir()
    was_cached(3.5)
    (other,) = set(folder.iterdir()) - {entry}
    entry.write_bytes(damage(entry.read_bytes(), other.read_bytes()))
    cache._memory.clear()
    assert not was_cached()


def test_a_folder_that_others_can_write_to_is_not_read(folder):
    was_cached()
    folder.chmod(0o777)
    cache._memory.clear()
    with pytest.warns(UserWarning, match="chmod"):
        assert not was_cached()


@pytest.mark.parametrize("name", ["torch.__version__", "triton.__version__", "distfuse.compile.cache._OWN_VERSION"])
def test_another_release_finds_nothing(folder, name, monkeypatch):
    cache.cached("content", lambda: "old")
    monkeypatch.setattr(name, "99.0")
    assert cache.cached("content", lambda: "new") == ("new", False)


@pytest.mark.parametrize("change", [{"arch": 80}, {"processors": 114}, {"shared_memory": 99 * 1024}])
def test_another_gpu_finds_nothing(folder, change, monkeypatch):
    monkeypatch.setenv("DISTFUSE_EXECUTOR", "reference")  # This GPU cannot load another's kernels.
    was_cached()
    target_for = backend.target_for
    monkeypatch.setattr(backend, "target_for", lambda *given: dataclasses.replace(target_for(*given), **change))
    assert not was_cached()


def test_the_version_covers_all_that_planning_imports():
    imported = set()
    for path in (path for layer in cache._LAYERS for path in layer.rglob("*.py")):
        modules = (node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom))
        imported |= {module.split(".")[1] for module in modules if module.startswith("distfuse.")}
    assert imported == {layer.name for layer in cache._LAYERS}


@pytest.mark.parametrize("thing", [Foreign(print), threading.Lock(), lambda: 0])
def test_what_cannot_leave_the_process_is_kept_in_memory_only(folder, thing):
    assert [cache.cached("content", lambda: [thing])[1] for _ in range(2)] == [False, True]
    assert not list(folder.iterdir())


def test_names_from_a_model_appear_in_no_generated_source(kernels):
    name = "odd'\"\\)\n# {0} name"
    library = torch.library.Library("odd_library", "FRAGMENT")
    library.define("odd_op(Tensor x, *, str odd_keyword) -> Tensor")
    library.impl("odd_op", lambda x, odd_keyword: x + len(odd_keyword), "CompositeExplicitAutograd")

    class OddModule(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.odd_layers = torch.nn.ModuleDict({name: torch.nn.Linear(4, 4, device=DEVICE)})

        def forward(self, odd_batch):
            odd_shift = torch.ops.odd_library.odd_op(odd_batch[name].detach(), odd_keyword=name)
            return self.odd_layers[name](odd_batch[name]).tanh() * odd_shift

    model, batch = OddModule(), {name: leaf(3, 4)}
    want = model(batch)
    torch.testing.assert_close(distfuse.jit(model, strict=True)(batch), want)
    (graph,) = distfuse.explain(model).graphs
    sources = [text for stage, text in graph.stages.items() if "launcher" in stage]
    assert len(sources) == 2 and graph.fusions
    # A keyword is spelled, as a quoted string.
    assert "odd" not in "".join([*sources, *(x.source for x in graph.fusions)]).replace("'odd_keyword'", "")


def test_a_kernel_that_the_gpu_cannot_hold_is_refused_when_it_is_built(kernels):
    compiled = distfuse.jit(lambda x: x.exp().sum(1), strict=True)
    compiled(data(2, 4096))
    (kernel,) = vars(compiled)[LOG].compilations[0].graphs[0].forward.plan.kernels.values()
    with pytest.raises(Unsupported, match="shared memory"):
        build(kernel, Target("triton", shared_memory=0))


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_on_a_terminal_only(terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", screen)
    with ThreadPoolExecutor(2) as pool:
        wait_for([pool.submit(time.sleep, 0), pool.submit(time.sleep, 1)])
    assert ("1 of 2 kernels" in screen.getvalue()) == terminal
