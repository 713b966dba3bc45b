def test_the_long_run_benchmark_reads_memory_up_to_the_last_step(run_script):
    report, printed = run_script("benchmark_long_run.py", "tiny-ragged", "--steps", "3", "--system", "eager")
    first, _, last = report["readings"]
    assert last["step"] == 3 and last["host_mib"] > 100 and "since step 1:" in printed
    assert report["growth"]["objects"] == last["objects"] - first["objects"]
