"""Merge conflicts that git really makes, and the diff command."""

import importlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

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


@pytest.fixture
def diff(monkeypatch, capfd):
    def run(*arguments):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["pytest_flops", "diff", *arguments])
        status = importlib.import_module("pytest_flops.__main__")._main()
        out, err = capfd.readouterr()
        return pytest.RunResult(status, out.splitlines(), err.splitlines(), 0)

    return run


def test_diff(project, diff, monkeypatch):
    commit(project, grown=1000, same=5, gone=7)
    says(diff(), "3 measurements: 3 unchanged.")
    commit(project, grown=1500, same=5)
    project.write("def test_new(flops): flops({'x': 1})", "sub/test_b.py").record()
    monkeypatch.chdir(project.path / "sub")
    says(
        diff("HEAD~1"),
        "test_a.py::test_grown: changed forward 1.00 K -> 1.50 K (+50.0%)",
        "layer 1.00 K 1.50 K +50.0%",
        "sub/test_b.py::test_new: new",
        "test_gone: removed",
    )
    rows = [line for line in diff("HEAD~1", "--markdown").outlines if "::" in line]
    assert rows[0].startswith("| `test_a.py::test_grown` | changed | 1.00 K -> 1.50 K (+50.0%) |")
    assert "test_same" in rows[-1]


def test_diff_runs_as_a_command(project):
    commit(project, m=100)
    project.measure("{'layer': 150}").record()
    result = project.pytester.run(sys.executable, "-m", "pytest_flops", "diff")
    says(result, "test_a.py::test_m: changed", "+50.0%")
    assert result.ret == 0


def test_the_manuals_recipe_shows_only_the_pull_requests_change(project, diff, monkeypatch):
    recipe = (Path(__file__).parents[2] / "docs" / "ci.md").read_text()
    (depth,) = re.findall(r"fetch-depth: (\d+)", recipe)
    (arguments,) = re.findall(r"-m pytest_flops diff (.*) >>", recipe)
    commit(project, mine=100, calm=1, theirs=100)
    git("switch", "-c", "pull")
    commit(project, mine=150, calm=1, theirs=100)
    git("switch", "main")
    commit(project, mine=100, calm=1, theirs=200)
    git("switch", "-c", "merged")
    assert git("merge", "--no-edit", "pull") == 0
    git("switch", "main")
    commit(project, mine=100, calm=1, theirs=300)
    assert git("clone", f"--depth={depth}", "-b", "merged", project.path.as_uri(), "runner") == 0
    monkeypatch.chdir("runner")
    says(diff(*arguments.split()), "test_mine` | changed", "+50.0%", "1 changed, 2 unchanged")


def test_diff_errors(project, diff, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(project.path.parent))
    says(diff(), "no git repository")
    commit(project, m=1)
    result = diff("no-such-branch")
    says(result, "'no-such-branch' is not a commit")
    project.baseline().write_text("{")
    says(diff(), "__flops__/test_a.json cannot be read")
    assert result.ret == 2


def commit_all(folder="."):
    git("-C", folder, "init", "-b", "main")
    assert git("-C", folder, "add", "-A") == git("-C", folder, "commit", "-m", "all") == 0


def sized(size):
    return f"def test_m(flops): flops({{'a': {size}}})"


@pytest.mark.parametrize("kind", ["folder", "absolute", "chain", "file"])
def test_diff_follows_links(project, diff, kind):
    store = project.path / "store"
    store.mkdir()
    (project.path / "alias").symlink_to("store")
    for name in "ab":
        project.write(sized(100), f"{name}/test_{name}.py")
        folder = project.path / name / "__flops__"
        if kind == "file":
            folder.mkdir()
            (folder / f"test_{name}.json").symlink_to(f"../../store/{name}.json")
        else:
            folder.symlink_to({"folder": "../store", "absolute": store, "chain": "../alias"}[kind])
    project.record()
    commit_all()
    project.write(sized(150), "b/test_b.py").record()
    says(diff(), "b/test_b.py::test_m: changed", "+50.0%", "2 measurements: 1 changed, 1 unchanged")


def test_diff_says_that_a_link_leads_outside(project, diff, tmp_path_factory):
    (project.path / "__flops__").symlink_to(tmp_path_factory.mktemp("elsewhere"))
    project.write(sized(1)).record()
    commit_all()
    says(diff(), "__flops__ is left out: this link leads out", "1 link or submodule could not")


def test_diff_reads_what_a_sparse_checkout_leaves_out(project, diff):
    project.write(sized(100), "in/test_a.py").write(sized(100), "out/test_b.py").record()
    commit_all()
    project.write(sized(150), "out/test_b.py").record()
    commit_all()
    assert git("sparse-checkout", "set", "in") == 0
    assert not (project.path / "out").exists()
    says(diff(), "2 measurements: 2 unchanged")
    says(diff("HEAD~1"), "out/test_b.py::test_m: changed", "1 changed, 1 unchanged")


def test_diff_enters_submodules(project, diff):
    project.write(sized(100), "sub/test_b.py").record()
    commit_all("sub")
    commit_all()
    says(diff(), "1 measurement: 1 unchanged")
    project.write(sized(150), "sub/test_b.py").record()
    commit_all("sub")
    commit_all()
    says(diff("HEAD~1"), "sub/test_b.py::test_m: changed", "+50.0%")
    shutil.rmtree(project.path / "sub")
    (project.path / "sub").mkdir()
    assert diff().outlines == ["No measurements."]
    says(diff("HEAD~1"), "sub is left out: this submodule has changed")


def test_diff_across_formats(project, diff):
    project.record_in_format_1(test_same=100, test_grown=100)
    commit_all()
    project.write(sized(100).replace("_m", "_same") + "\n" + sized(150).replace("_m", "_grown"))
    project.record()
    says(diff(), "test_grown: changed", "+50.0%", "1 changed, 1 unchanged")


def test_a_merge_of_two_formats_is_repaired(project):
    project.record_in_format_1(test_both=100, test_calm=100)
    commit_all()
    git("switch", "-c", "theirs")
    project.record_in_format_1(test_both=200, test_calm=100, test_y=7)
    commit_all()
    git("switch", "main")
    project.write(sized(300).replace("_m", "_both")).record()
    commit_all()
    assert git("merge", "theirs") == 1
    project.record()
    assert project.recorded() == {"test_both": 300, "test_calm": 100, "test_y": 7}


def test_a_clean_merge_that_repeats_a_test_is_repaired(project, diff):
    def tests_in(path):
        return path.read_text().partition('"tests": {')[2].rstrip().removesuffix("}").rstrip()[:-1]

    other = tests_in(project.write(sized(1)).record().baseline())
    path = project.write(sized(2)).record().baseline()
    path.write_text(path.read_text().replace('"tests": {', f'"tests": {{{other},'))
    commit_all()
    says(project.run(), "repeats a key", f"To repair it: pytest {UPDATE} 'test_a.py'")
    assert project.write(sized(3)).record().recorded() == {"test_m": 3}
    assert (project.run().ret, diff().ret) == (0, 0)
