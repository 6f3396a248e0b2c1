"""Merge conflicts that git really makes, and the diff command."""

import subprocess
import sys

import pytest

from tests.project import PRUNE, UPDATE, says


def git(*arguments):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    return subprocess.run(
        ["git", *identity, *arguments], capture_output=True, check=False
    ).returncode


def commit(project, **sizes):
    tests = (f"def test_{name}(flops): flops({{'layer': {size}}})" for name, size in sizes.items())
    project.write("\n".join(tests))
    if git("rev-parse", "--resolve-git-dir", ".git"):
        git("init", "-b", "main")
    project.record(PRUNE)
    assert git("add", "__flops__") == git("commit", "-m", "record") == 0


@pytest.fixture(params=["merge", "diff3", "zdiff3"])
def conflicted(project, request):
    commit(project, both=100, calm=100)
    git("switch", "-c", "theirs")
    commit(project, both=200, calm=100, y=7)
    git("switch", "main")
    commit(project, both=300, calm=100, z=9)
    assert git("-c", f"merge.conflictStyle={request.param}", "merge", "theirs") == 1
    return project.write(
        "def test_both(flops): flops({'layer': 400})\ndef test_calm(flops): flops({'layer': 100})"
    )


def test_an_update_repairs_a_conflict(conflicted):
    result = conflicted.run()
    result.assert_outcomes(failed=2)
    says(result, "has a merge conflict", f"{UPDATE} 'test_a.py'")
    says(conflicted.run(UPDATE, "-k", "both"), "merge conflict repaired")
    assert conflicted.recorded() == {"test_both": 400, "test_calm": 100, "test_y": 7, "test_z": 9}


def test_a_disputed_entry_must_be_measured_or_pruned(conflicted):
    before = conflicted.baseline().read_bytes()
    result = conflicted.run(UPDATE, "-k", "calm")
    says(result, "the sides disagree on test_both")
    assert (result.ret, conflicted.baseline().read_bytes()) == (1, before)
    conflicted.write("def test_calm(flops): flops({'layer': 100})").record(PRUNE)
    assert conflicted.recorded() == {"test_calm": 100}


def diff(project, *arguments):
    return project.pytester.run(sys.executable, "-m", "pytest_flops", "diff", *arguments)


def test_diff(project, monkeypatch):
    commit(project, grown=1000, same=5, gone=7)
    says(diff(project), "3 measurements: 3 unchanged.")
    commit(project, grown=1500, same=5)
    project.write("def test_new(flops): flops({'x': 1})", "sub/test_b.py").record()
    monkeypatch.chdir(project.path / "sub")
    says(
        diff(project, "HEAD~1"),
        "test_a.py::test_grown: changed forward 1.00 K -> 1.50 K (+50.0%)",
        "layer 1.00 K 1.50 K +50.0%",
        "sub/test_b.py::test_new: new",
        "test_gone: removed",
    )
    rows = [line for line in diff(project, "HEAD~1", "--markdown").outlines if "::" in line]
    assert rows[0].startswith("| `test_a.py::test_grown` | changed | 1.00 K -> 1.50 K (+50.0%) |")
    assert "test_same" in rows[-1]


def test_diff_errors(project, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(project.path.parent))
    says(diff(project), "no git repository")
    commit(project, m=1)
    result = diff(project, "no-such-branch")
    says(result, "'no-such-branch' is not a commit")
    project.baseline().write_text("{")
    says(diff(project), "__flops__/test_a.json cannot be read")
    assert result.ret == 2
