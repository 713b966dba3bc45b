import os
import re
from pathlib import Path

from distfuse.command import main


def test_a_sound_machine_passes_with_a_real_collective(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DISTFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    status, output = main(["doctor"]), capsys.readouterr().out
    assert status == 0, output
    assert re.search(r"ok +triton +compiled", output) and re.search(r"ok +ranks +an all-reduce between 2", output)


def test_a_broken_mpirun_fails_with_its_words_and_a_cure(tmp_path, monkeypatch, capsys):
    (tmp_path / "mpirun").write_text("#!/bin/sh\necho libmpi is missing\nexit 127\n")
    (tmp_path / "mpirun").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert main(["doctor", "mpi", "ranks", "packages"]) == 1
    output = capsys.readouterr().out
    assert output.count("FAIL") == output.count("Cure:") == 2
    assert "libmpi is missing" in output and "packages" in output
