"""The manual's examples run, and its figures are the code's."""

import re
from pathlib import Path

import pytest

from pytest_flops.costs.formulas import FUSED

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[name].read_text(), re.S | re.M)


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, "python")])
def test_examples(pytester, name):
    pytester.makepyfile(test_page="\n".join(blocks(name, "python")))
    result = pytester.runpytest_subprocess("--flops-update-baseline", "--flops-strict")
    # Most examples assert as they are imported.
    assert result.ret in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)


def test_the_readmes_failure_is_the_real_one(pytester):
    (example,), (failure,) = blocks("README.md", "python"), blocks("README.md", "text")
    pytester.makepyfile(test_encoder=example)
    pytester.runpytest_subprocess("--flops-update-baseline")
    pytester.makepyfile(test_encoder=example.replace("2048", "2304") + "# edited")
    assert failure in pytester.runpytest_subprocess().stdout.str()


def test_each_constant_is_documented():
    rows = re.findall(r"^\| `(\w+)` \| (\d+) \| (\d+) \|", PAGES["counting.md"].read_text(), re.M)
    assert {name: (int(forward), int(backward)) for name, forward, backward in rows} == FUSED


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    for file, anchor in re.findall(r"\]\(([\w/.]*)#?([\w-]*)\)", PAGES[name].read_text()):
        text = (PAGES[name].parent / (file or name)).read_text()
        headings = [
            line.strip("# ").lower().replace(" ", "-") for line in re.findall("^#.*", text, re.M)
        ]
        assert anchor in ["", *headings]
