import os

import pytest

from distfuse.command import main
from distfuse.kernels import storage

KINDS = ["plans-v2", "kernels-v2"]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTFUSE_CACHE_DIR", str(tmp_path))


def name(number):
    return f"{number:064x}"


def test_it_shows_and_clears_its_own_files_only(tmp_path, capsys):
    for kind in KINDS:
        storage.write(kind, name(1), bytes(2**19))
    theirs = [tmp_path / name(2), tmp_path / "plans-v2/notes.txt"]
    for path in theirs:
        path.touch()
    assert main(["cache"]) == 0
    assert f"{tmp_path}: 2 entries, 1.0 MiB of at most 2048" in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0
    assert sorted(path for path in tmp_path.rglob("*") if path.is_file()) == theirs


def test_the_entries_unused_for_longest_give_way(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTFUSE_CACHE_MB", "1")
    for number in range(3):
        storage.write(KINDS[number % 2], name(number), bytes(300_000))
        os.utime(tmp_path / KINDS[number % 2] / name(number), (number, number))
    assert storage.read(KINDS[0], name(0))
    storage.write(KINDS[1], name(3), bytes(300_000))
    assert sorted(entry.path.name for entry in storage.entries()) == [name(0), name(2), name(3)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_folder_that_others_can_write_to_is_not_read(tmp_path, capsys, kind):
    storage.write(kind, name(1), b"code")
    (tmp_path / kind).chmod(0o777)
    with pytest.warns(UserWarning, match="chmod 700"):
        assert storage.read(kind, name(1)) is None
    assert main(["doctor", "cache"]) == 1
    assert "chmod 700" in capsys.readouterr().out


def test_the_doctor_finds_an_open_directory_that_is_still_empty(tmp_path, capsys):
    tmp_path.chmod(0o770)
    assert main(["doctor", "cache"]) == 1
    assert f"{tmp_path}, as others can write" in capsys.readouterr().out


def test_a_limit_that_is_no_number_is_named(monkeypatch, capsys):
    monkeypatch.setenv("DISTFUSE_CACHE_MB", "2G")
    assert main(["cache"]) == 1
    assert "DISTFUSE_CACHE_MB is '2G'" in capsys.readouterr().err
