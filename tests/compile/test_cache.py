"""Plans are found by content, and a damaged or foreign entry is never run."""

import io
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import distfuse
from distfuse.compile import cache
from distfuse.compile.runtime.building import wait_for
from tests.support import data


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTFUSE_CACHE_DIR", str(tmp_path))
    cache._memory.clear()
    return tmp_path / "plans-v1"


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


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_on_a_terminal_only(terminal, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", screen)
    with ThreadPoolExecutor(2) as pool:
        wait_for([pool.submit(time.sleep, 0), pool.submit(time.sleep, 1)])
    assert ("1 of 2 kernels" in screen.getvalue()) == terminal
