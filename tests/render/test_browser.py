"""The HTML report as headless Chromium lays it out."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
# The report allows no script of its own, so a page around it does the clicking and measuring.
DRIVER = """
<iframe srcdoc="%s" width="1000" height="800" onload="
  const page = this.contentDocument, style = cell => this.contentWindow.getComputedStyle(cell);
  const shown = () => Object.fromEntries([...page.querySelectorAll('.icicle div')]
    .filter(cell => cell.offsetWidth)
    .map(cell => [cell.textContent,
      [cell.offsetWidth / cell.parentNode.offsetWidth, style(cell).backgroundColor]]));
  const choose = name =>
    [...page.querySelectorAll('label')].find(label => label.textContent == name).click();
  choose('forward');
  const forward = shown();
  choose('activation_bytes');
  const saved = shown();
  choose('backward');
  const bars = [...page.querySelectorAll('.timeline i')]
    .map(bar => [bar.offsetHeight / bar.parentNode.clientHeight, bar.className]);
  const fetched = this.contentWindow.performance.getEntriesByType('resource').length;
  document.title = JSON.stringify([forward, shown(), saved, bars, fetched]);
"></iframe>
"""


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on PATH")
def test_the_charts_switch_quantities_fold_layers_and_colour_growth(project):
    project.measure("{'same': (250, 800), 'grown': (100, 100), 'less': (900, 100)}").record()
    project.measure(
        "{'same': (250, 800), 'grown': (500, 100), 'less': (250, 100)}, params=0, "
        "saves={'l.0': 100, 'l.1': 100, 'l.2': 100, 'same': 100}"
    ).run("--flops-report=html")
    driver = project.path / "driver.html"
    driver.write_text(DRIVER % html.escape((project.path / "flops-report.html").read_text()))
    flags = """--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom
        --disable-background-networking --disable-component-update"""
    command = [
        CHROMIUM,
        *flags.split(),
        f"--user-data-dir={project.path / 'profile'}",
        driver.as_uri(),
    ]
    command += ["--no-sandbox"] * (os.geteuid() == 0)
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    forward, backward, saved, bars, fetched = json.loads(re.search("<title>(.*?)</title>", dom)[1])

    names = "same", "grown", "less"
    assert [forward[name][0] for name in names] == pytest.approx([0.25, 0.5, 0.25], abs=0.01)
    assert [backward[name][0] for name in names] == pytest.approx([0.8, 0.1, 0.1], abs=0.01)
    grown, less = (
        [int(part) for part in re.findall(r"\d+", forward[name][1])] for name in names[1:]
    )
    assert (grown[0] > 2 * grown[2], less[2] > 2 * less[0]) == (True, True)  # red, and blue
    assert (backward["grown"][1], fetched) == (forward["same"][1], 0)
    assert saved.keys() == {"(model)", "l", "{0..2}", "same"}
    assert saved["{0..2}"][0] == pytest.approx(0.75, abs=0.01)
    assert [height for height, _ in bars] == pytest.approx([0, 0.25, 0.5, 0.75, 1], abs=0.01)
    assert [kind for _, kind in bars] == ["forward"] * 4 + ["forward peak"]
