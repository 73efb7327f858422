"""The report's goals: GPT-2's in a minute, and one of 8,192 tokens under 10 MB that opens in 2 seconds."""

import shutil
import subprocess
import sys
from pydoc_data.topics import topics

import pytest
from playwright.sync_api import sync_playwright

import headscope


def test_default_report_of_gpt2(benchmark, tmp_path):
    """The whole command, with its imports and the loading of the model."""
    command = [sys.executable, "-m", "headscope", "report", "openai-community/gpt2", "--out", tmp_path / "gpt2.html"]
    benchmark.group = "report: making GPT-2's"
    benchmark.pedantic(subprocess.run, [command], {"check": True}, rounds=1)
    assert benchmark.stats["max"] < 60


@pytest.fixture(scope="module")
def long_report(tmp_path_factory):
    """On English prose that every Python has: its own reference manual."""
    path = tmp_path_factory.mktemp("report") / "long.html"
    assert headscope.report("HuggingFaceTB/SmolLM2-135M", topics.values(), out=path).text_scores.info["tokens"] == 8192
    return path


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_opening_a_report_of_8192_tokens(benchmark, long_report):
    """From asking a new tab for the file until the first head's attention is painted."""

    def load(page):
        page.goto(long_report.as_uri())
        page.wait_for_selector("#attention[data-shows]")
        page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")

    benchmark.group = "report: opening SmolLM2-135M's, 8,192 tokens"
    benchmark.extra_info["megabytes"] = long_report.stat().st_size / 1e6
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        benchmark.pedantic(load, setup=lambda: ([browser.new_page()], {}), rounds=5)
    assert benchmark.extra_info["megabytes"] < 10
    assert benchmark.stats["median"] < 2
