"""The cache on disk gives back what was written, or nothing: whoever else writes, and whatever the disk does."""

import errno
import os
import signal
import subprocess
import sys

import pytest

from distfuse.kernels import storage

KIND, NAME = "plans-v2", "0" * 64


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTFUSE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def start(script):
    """A process with `storage` alone, which spares it the import of torch."""
    head = f"import runpy, types; storage = types.SimpleNamespace(**runpy.run_path({storage.__file__!r}))\n"
    return subprocess.Popen([sys.executable, "-W", "error", "-c", head + script], stdin=subprocess.PIPE)


CROWD = f"""
import sys
sys.stdin.read()
found = 0
for turn in range(200):
    name, data = f"{{turn % 20:064x}}", bytes([turn % 20]) * 50_000
    storage.write({KIND!r}, name, data)
    stored = storage.read({KIND!r}, name)
    assert stored in (data, None)
    found += stored == data
assert found
"""


def test_eight_processes_fill_and_trim_it_at_once(root, monkeypatch):
    monkeypatch.setenv("DISTFUSE_CACHE_MB", "0.5")
    crowd = [start(CROWD) for _ in range(8)]
    for process in crowd:
        process.stdin.close()
    assert [process.wait() for process in crowd] == [0] * 8
    left = list((root / KIND).iterdir())
    assert left and all(storage.read(KIND, path.name) == bytes([int(path.name, 16)]) * 50_000 for path in left)
    assert len(left) * 50_000 <= 2**19 * 1.7  # Each process may have added a tenth since it last measured.


KILLED = f"""
import resource, signal
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
storage.write({KIND!r}, {NAME!r}, bytes(100_000))
"""


def test_a_kill_in_mid_write_keeps_the_old_entry_and_its_draft_is_trimmed(root):
    storage.write(KIND, NAME, b"old")
    with start(KILLED) as process:
        assert process.wait() == -signal.SIGXFSZ
    assert storage.read(KIND, NAME) == b"old"
    assert sorted(entry.size for entry in storage.entries()) == [35, 1000]
    storage.trim(0)
    assert not list((root / KIND).iterdir())


@pytest.mark.parametrize("damage", [lambda x: x[:-1], lambda x: x[:7], lambda x: x + b"\0", lambda x: x[:-1] + b"x"])
def test_a_damaged_entry_is_missing_until_it_is_written_again(root, damage):
    storage.write(KIND, NAME, b"code")
    path = root / KIND / NAME
    path.write_bytes(damage(path.read_bytes()))
    assert storage.read(KIND, NAME) is None
    storage.write(KIND, NAME, b"code")
    assert storage.read(KIND, NAME) == b"code"


@pytest.mark.parametrize(("code", "calls"), [(errno.ENOSPC, ["replace"]), (errno.EROFS, ["open", "utime", "mkdir"])])
def test_a_full_or_read_only_disk_warns_once_and_is_still_read(root, code, calls, monkeypatch):
    def refuse(*_args, **_kwargs):
        raise OSError(code, os.strerror(code))

    storage.write(KIND, NAME, b"old")
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match=os.strerror(code)) as caught:
        for call in calls:
            patch.setattr(os, call, refuse)
        for name in (NAME, "1" * 64):
            storage.write(KIND, name, b"new")
        assert storage.read(KIND, NAME) == b"old"
    assert len(caught) == 1 and os.listdir(root / KIND) == [NAME]


def test_an_entry_over_the_limit_pushes_nothing_out(monkeypatch):
    monkeypatch.setenv("DISTFUSE_CACHE_MB", "0.1")
    storage.write(KIND, NAME, b"small")
    storage.write(KIND, "1" * 64, bytes(200_000))
    assert [entry.path.name for entry in storage.entries()] == [NAME]


def test_it_is_private_whatever_the_umask(root):
    before = os.umask(0)
    try:
        storage.write(KIND, NAME, b"code")
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in (root, root / KIND, root / KIND / NAME)] == [0o700, 0o700, 0o600]


@pytest.mark.filterwarnings("ignore:distfuse does not use the cache")
@pytest.mark.parametrize("part", ["", KIND, f"{KIND}/{NAME}"])
def test_nothing_is_read_from_where_others_can_write(root, part):
    storage.write(KIND, NAME, b"code")
    for mode, found in ((0o770, None), (0o707, None), (0o755, b"code")):
        (root / part).chmod(mode)
        assert storage.read(KIND, NAME) == found


def test_a_sticky_directory_may_be_shared_but_another_users_folder_in_it_is_not_read(root, monkeypatch):
    storage.write(KIND, NAME, b"code")
    root.chmod(0o1777)
    assert storage.read(KIND, NAME) == b"code"
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.warns(UserWarning, match="others can write"):
        assert storage.read(KIND, NAME) is None
