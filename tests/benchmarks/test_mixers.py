import benchmark_mixers
import pytest


@pytest.mark.long
def test_each_mixer_is_timed(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["benchmark_mixers.py", "--workloads", "tiny"])
    benchmark_mixers.main()
    times = [float(part.split()[-1]) for part in capsys.readouterr().out.split(" ms")[:-1]]
    assert len(times) == 3 and min(times) > 0
