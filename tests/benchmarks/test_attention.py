import benchmark_attention
import pytest


def test_packed_attention_is_timed_only_if_it_agrees_with_its_rival(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["benchmark_attention.py", "--workloads", "tiny", "--batches", "1"])
    benchmark_attention.main()
    assert "flash" in capsys.readouterr().out
    packed = benchmark_attention.packed
    monkeypatch.setattr(benchmark_attention, "packed", lambda lengths, *rest: packed([sum(lengths)], *rest))
    with pytest.raises(SystemExit, match="apart"):
        benchmark_attention.main()
