"""The page, in a real browser."""

import os
import shutil

import pytest
import torch

import distfuse
from tests.profiling.made_up import job, report, write
from tests.support import data

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium")
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="no browser: install chromium, or set CHROMIUM to its path")


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture
def show(browser, capsys):
    """Opens a run's page offline. It may neither fail nor ask for anything but itself."""
    page, complaints, requests = browser.new_page(offline=True, viewport={"width": 1280, "height": 1000}), [], []
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda request: requests.append(request.url))

    def show(directory, *options):
        report(capsys, directory, *options, "--html")
        page.goto((directory / "report.html").as_uri())
        return page

    yield show
    page.close()
    assert complaints == [] and len(requests) == 1


def names(page):
    return page.locator("#rows tbody td:first-child").all_text_contents()


def test_a_real_runs_row_opens_its_ir_and_kernel(tmp_path, show):
    function = distfuse.jit(lambda x: torch.tanh(x @ x) + 1, strict=True)
    with distfuse.profile(tmp_path):
        function(data(128, 128))
    page = show(tmp_path)
    assert page.locator("#roofline circle").count() == 2
    row = page.locator("#rows tbody tr", has_text="fused_tanh").first
    row.click()
    source, ir, kernel = page.locator(".detail pre").all_text_contents()
    assert "torch.tanh(x @ x) + 1" in source and "= tanh(" in ir and "def fused_tanh(" in kernel
    row.press("Enter")
    assert page.locator(".detail").count() == 0


def test_the_table_sorts_by_numbers_filters_and_follows_the_chosen_rank(tmp_path, show):
    page = show(write(tmp_path, job(4, slow=2, fusions=12)))
    head = page.locator("#rows").get_by_role("button", name="MB")
    head.click()
    assert names(page)[:3] == ["fused_tanh11", "fused_tanh10", "fused_tanh9"]
    page.fill("#filter", "TANH1")
    head.click()
    assert names(page) == ["fused_tanh1", "fused_tanh10", "fused_tanh11"]
    page.select_option("#rank", label="rank 2")
    assert page.locator("#rows tbody td:nth-child(5)").all_text_contents() == ["4.000", "1.000", "1.000"]


DARKEST = """canvas => {
  const line = canvas.getContext("2d").getImageData(0, 8, canvas.width, 1).data;
  const reds = Array.from({ length: canvas.width }, (_, x) => line[4 * x + 3] ? line[4 * x] : 255);
  return reds.indexOf(Math.min(...reds)) / canvas.width;
}"""


def test_at_512_ranks_the_slow_one_stands_out_in_a_small_page(tmp_path, show):
    page = show(write(tmp_path, job(512, slow=300, fusions=50)))
    assert page.locator("#ranks tr.slow td:first-child").all_text_contents() == ["300"]
    assert page.locator("#heat-names div").first.text_content().startswith("fused_tanh1 ")
    assert 512 * page.locator("#heat-map").evaluate(DARKEST) == pytest.approx(300, abs=1.5)
    box = page.locator("#timeline").bounding_box()
    page.locator("#timeline").hover(position={"x": 64 + (box["width"] - 64) * 4 / 53.5, "y": 300.5})
    assert page.text_content("#tip").startswith("fused_tanh1 ") and "rank 300" in page.text_content("#tip")
    assert box["height"] == 512 and page.evaluate("document.documentElement.scrollWidth") <= 1280
    assert (tmp_path / "report.html").stat().st_size < 2**20 and page.locator("*").count() < 10_000


def test_names_and_source_stay_text(tmp_path, show):
    name = "</script><b id=bold>$data ${style}</b><!--<script>&amp;\u2028"
    run = write(tmp_path / "run", job(2, slow=1, name=name))
    page = show(run, "--against", write(tmp_path / "other", job(2, name=name)))
    page.locator("#heat-names div").first.click()
    assert page.locator(".detail pre").all_text_contents() == [name, f"v1 = {name}", f"def {name}"]
    assert name in page.text_content("#findings") and name in page.text_content("#against")
    assert page.locator("#bold").count() == 0
