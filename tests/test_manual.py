"""The manual's examples run, and its figures and messages are the code's."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

from pytest_flops.costs.formulas import FUSED

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
UPDATE = "--flops-update-baseline"
TESTED_BELOW = "README.md", "tutorial.md"


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[name].read_text(), re.S | re.M)


@pytest.mark.parametrize(
    "name", [name for name in PAGES if blocks(name, "python") and name not in TESTED_BELOW]
)
def test_examples(pytester, name):
    first = 2 if name == "recipes.md" else 0  # The first recipe is a folder of its own.
    pytester.makepyfile(test_page="\n".join(blocks(name, "python")[first:]))
    result = pytester.runpytest_subprocess(UPDATE, "--flops-strict")
    # Most examples assert as they are imported.
    assert result.ret in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)


def test_the_recipe_for_a_training_repository(pytester):
    conftest, test = blocks("recipes.md", "python")[:2]
    pytester.makepyfile(**{"budgets/conftest": conftest, "budgets/test_step": test})
    result = pytester.runpytest_subprocess("budgets", UPDATE, "--flops-strict")
    result.assert_outcomes(passed=1)
    assert '"device": "h100"' in (pytester.path / "budgets/__flops__/test_step.json").read_text()


def assert_printed(shown, result):
    """The manual's lines are printed in this order. A line of three dots stands for any others."""
    printed = iter(result.outlines)
    assert [line for line in shown.splitlines() if line != "..." and line not in printed] == []


def test_the_readmes_failure_is_the_real_one(pytester):
    example, (failure,) = "\n".join(blocks("README.md", "python")), blocks("README.md", "text")
    pytester.makepyfile(test_models=example)
    pytester.runpytest_subprocess(UPDATE, "--flops-strict").assert_outcomes(passed=2, warnings=0)
    unfused = example.replace("use_cache=False", 'use_cache=False, attn_implementation="eager"')
    pytester.makepyfile(test_models=unfused)
    assert_printed(failure, pytester.runpytest_subprocess("-k", "llama"))


def test_the_tutorial_shows_what_happens(pytester, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    (example,) = blocks("tutorial.md", "python")
    table, failure, summary = blocks("tutorial.md", "text")
    test = pytester.mkdir("tests") / "test_mlp.py"
    test.write_text(example)
    assert_printed(table, pytester.runpytest_subprocess(UPDATE, "--flops-report=term"))

    author = "-c", "user.name=Test", "-c", "user.email=test@example.com"
    for command in ("init", "-b", "main"), ("add", "tests"), (*author, "commit", "-m", "Record"):
        subprocess.run(["git", *command], cwd=pytester.path, check=True, capture_output=True)
    test.write_text(example.replace("8192", "8190") + "# edited\n")
    assert_printed(failure, pytester.runpytest_subprocess())
    pytester.runpytest_subprocess(UPDATE).assert_outcomes(passed=1)
    assert_printed(summary, pytester.run(sys.executable, "-m", "pytest_flops", "diff", "main"))


def test_troubleshooting_quotes_real_messages():
    texts = "\n".join(
        node.value
        for path in (ROOT / "pytest_flops").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    quoted = re.findall(r"^\| `([^`]+)` \|", PAGES["troubleshooting.md"].read_text(), re.M)
    assert quoted
    assert [message for message in quoted if message not in texts] == []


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
