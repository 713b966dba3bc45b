import pytest


@pytest.mark.long
def test_the_definition_benchmark_counts_compilations_kernels_and_products(run_script):
    report, _ = run_script("benchmark_definition.py", "--sizes", "tiny", "--calls", "5")
    assert report["attention"]["compilations"] == report["overheads"]["kernels"] == 1
    assert (report["sum_of_products"]["gemms"], report["sum_of_products"]["kernels"]) == (1, 0)
