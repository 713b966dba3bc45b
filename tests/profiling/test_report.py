"""`distfuse report` on jobs whose numbers are known."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from distfuse.command import main
from tests.profiling.made_up import job, report, write


def row_of(summary, key):
    return next(row for row in summary["rows"] if row["key"] == key)


def test_a_profile_of_the_first_release_opens_whole(capsys):
    summary = report(capsys, Path(__file__).parents[1] / "released" / "profile", "--json")
    assert (summary["problems"], len(summary["rows"]), summary["ranks"][0]["tokens_given"]) == ([], 3, 0)
    assert (summary["rows"][0]["name"], summary["rows"][0]["time_ms"]) == ("fused_tanh", pytest.approx(8.701697))


def test_the_slow_rank_is_named_and_not_its_partner_that_passes_the_delay_on(tmp_path, capsys):
    summary = report(capsys, write(tmp_path, job(16, slow=5)), "--json")
    (slow,) = summary["slow_ranks"]
    assert (slow["rank"], slow["delay_ms"], [(x["key"], x["ms"]) for x in slow["loses_in"]]) == (5, 3, [("f1", 3)])
    waits, transfers = (row_of(summary, "sum")["by_rank"][name] for name in ("wait_ms", "transfer_ms"))
    assert waits == [3 * (rank != 5) for rank in range(16)] and transfers == pytest.approx([0.4] * 16)
    assert report(capsys, tmp_path).split("\n")[3].startswith("  Rank 5 on node0 holds the others up by 3.00 ms")


def test_no_rank_is_named_in_an_even_job_nor_for_starting_to_record_late(tmp_path, capsys):
    first, second = job(2)
    (row, group, start, duration), *rest = first.collectives
    later = [(a, b, c + 10**6, d) for a, b, c, d in rest]
    early = replace(first, began_ns=first.began_ns - 10**9, collectives=[(row, group, start, duration + 10**6), *later])
    summary = report(capsys, write(tmp_path, [early, second]), "--json")
    assert summary["slow_ranks"] == [] and "1000 ms apart" in summary["findings"][1]


def test_a_row_is_held_against_the_tighter_of_the_two_limits(tmp_path, capsys):
    (profile,) = job(1, fusions=2)
    product = replace(profile.rows[0], subject=replace(profile.rows[0].subject, dtype="bfloat16"), flops=8e11)
    write(tmp_path, [replace(profile, rows=[product, *profile.rows[1:]], matrix_rates={"bfloat16": 5e14})])
    summary = report(capsys, tmp_path, "--json")
    found = [row_of(summary, key)[name] for key in ("f0", "f1") for name in ("share", "to_win_ms")]
    assert found == pytest.approx([0.8, 0.2, 0.5, 0.5])
    assert "0.50 ms a step (20%) to win in fused_tanh1" in next(x for x in summary["findings"] if "to win" in x)


@pytest.mark.parametrize(("idle_us", "verdict"), [(100, "The host is not the limit"), (5000, "The host is the limit")])
def test_an_idle_device_is_blamed_on_the_host(tmp_path, capsys, idle_us, verdict):
    assert verdict in report(capsys, write(tmp_path, job(2, idle_us=idle_us)))


def test_files_that_are_missing_damaged_or_stale_are_named_and_the_rest_is_reported(tmp_path, capsys):
    profiles = list(job(10, slow=0))
    write(tmp_path, [*profiles[:5], replace(profiles[5], began_ns=10**17), *profiles[6:8]])
    paths = [tmp_path / f"rank-{rank}.json" for rank in range(8)]
    paths[3].write_text(paths[3].read_text()[:500])
    paths[4].write_text(paths[4].read_text().replace('"version": 1', '"version": 2'))
    paths[7].write_text(paths[7].read_text().replace('"host_us": 10', '"host_us": "10"'))
    summary = report(capsys, tmp_path, "--json", "--html", "--trace")
    assert [rank["rank"] for rank in summary["ranks"]] == [0, 1, 2, 6] and summary["slow_ranks"][0]["rank"] == 0
    named = ["3.json is left out: it is cut", "4.json is left out: it is no profile of version 1", "rank-7.json"]
    named += ["rank 5 is left out: it is from an earlier run", "ranks 8-9 is missing"]
    assert all(part in problem for part, problem in zip(named, summary["problems"], strict=True))


def test_a_rank_that_recorded_other_collectives_is_not_matched_with_the_rest(tmp_path, capsys):
    first, second = job(2, slow=1)
    write(tmp_path, [first, replace(second, collectives=second.collectives[1:])])
    summary = report(capsys, tmp_path, "--json")
    assert summary["slow_ranks"] == [] and "Record the same steps on all ranks" in summary["problems"][0]


def test_bad_paths_are_errors_that_lose_nothing(tmp_path, capsys):
    run = write(tmp_path / "run", job(1))
    before = (run / "rank-0.json").read_text()
    cases = {
        "holds no rank-N.json": [tmp_path],
        "is no directory": [run / "rank-0.json"],
        "choose another name": [run, "--trace", run / "rank-0.json"],
        "No such file": [run, "--html", tmp_path / "absent" / "page.html"],
    }
    for message, arguments in cases.items():
        assert main(["report", *map(str, arguments)]) == 1 and message in capsys.readouterr().err
    assert (run / "rank-0.json").read_text() == before


def test_the_trace_puts_hosts_with_different_clocks_on_one(tmp_path, capsys):
    report(capsys, write(tmp_path, job(24, slow=9, skew_us=2_000_000)), "--trace")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    ends = {x["pid"]: x["ts"] + x["dur"] for x in events if x["name"] == "all_reduce"}
    assert list(ends.values()) == pytest.approx([13000] * 24)


def test_against_lists_what_changed_came_and_went(tmp_path, capsys):
    old, new = write(tmp_path / "old", job(1, fusions=3)), write(tmp_path / "new", job(1, slow=0, fusions=2))
    against = report(capsys, new, "--against", old, "--json")["against"]
    assert (against["before_ms"], against["after_ms"]) == (3.5, 5.5)
    assert [(x["key"], x["before_ms"], x["after_ms"]) for x in against["rows"][:2]] == [("f1", 1, 4), ("f2", 1, None)]
    assert "new  1.000  +1.000  fusion: fused_tanh2" in report(capsys, old, "--against", new)


def test_names_cannot_steer_the_terminal(tmp_path, capsys):
    printed = report(capsys, write(tmp_path, job(1, name="\x1b[2Jgröße\n")))
    assert "\x1b" not in printed and "\\x1b[2Jgröße\\n" in printed


def test_a_file_whose_rows_name_no_function_opens(tmp_path, capsys):
    path = write(tmp_path, job(1)) / "rank-0.json"
    text = path.read_text()
    assert '"function": "", ' in text
    path.write_text(text.replace('"function": "", ', ""))
    assert "fusion: fused_tanh1" in report(capsys, tmp_path)
