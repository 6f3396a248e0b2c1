"""Under pytest-xdist the files are those of a serial run."""

import shutil

import pytest

from tests.project import PRUNE, UPDATE, says

XDIST = "-p", "xdist.plugin", "-n2"
SUITE = """
    @pytest.mark.xdist_group("big")
    @pytest.mark.parametrize("size", range(6))
    def test_m(flops, size):
        flops({"a": 10**30 + size})
        flops.using(name="second")({"é": size})

    class TestNet:
        def test_m(self, flops): flops({"a": 1})
"""


def files(project):
    return {path.name: path.read_bytes() for path in (project.path / "__flops__").iterdir()}


@pytest.mark.parametrize(
    "mode", ["load", "loadscope", "loadfile", "loadgroup", "worksteal", "each"]
)
def test_every_mode_writes_the_same_bytes(project, mode):
    reports = "--flops-report=json:report.json", "-Wignore::pytest.PytestUnknownMarkWarning"
    serial = files(project.write(SUITE).write(SUITE, "test_b.py").record(*reports))
    report = (project.path / "report.json").read_bytes()
    shutil.rmtree(project.path / "__flops__")
    project.write("def test_old(flops): flops({})").write(
        "def test_old(flops): flops({})", "test_c.py"
    )
    project.record("test_a.py", "test_c.py").write(SUITE)
    (project.path / "test_c.py").unlink()
    assert project.spawn(*XDIST, f"--dist={mode}", UPDATE, PRUNE, *reports).ret == 0
    assert (files(project), (project.path / "report.json").read_bytes()) == (serial, report)


def test_a_crashing_worker_loses_nothing(project):
    source = """
        @pytest.mark.parametrize("index", range(6))
        def test_m(flops, index):
            flops({"a": %d})
            if index == 2: %s
    """
    project.write(source % (1, "pass") + "    def test_old(flops): flops({'a': 1})").record()
    result = project.write(source % (2, "os._exit(1)")).spawn(*XDIST, UPDATE, PRUNE)
    says(result, "crashed", "Nothing was pruned")
    assert project.recorded() == {"test_old": 1} | {
        f"test_m[{i}]": 1 if i == 2 else 2 for i in range(6)
    }


def test_notes_failures_and_stale_entries_reach_the_controller(project):
    source = "def test_less(flops): flops({'a': %d})\ndef test_more(flops): flops({'a': %d})\n"
    project.write(source % (100, 100) + "def test_old(flops): flops({})").record()
    result = project.write(source % (50, 200)).spawn(*XDIST)
    result.assert_outcomes(passed=1, failed=1)
    says(result, "forward grew", "test_less: forward dropped", "test_old (its test is gone)")


def test_a_worker_in_another_copy_updates_this_one_or_refuses(project, tmp_path_factory):
    source = "def test_m(flops): flops({'a': %d})\n"
    project.write(source % 1 + "def test_old(flops): flops({})").write(source % 1, "test_b.py")
    project.record().write(source % 2).write(source % 2, "test_b.py")
    copy = shutil.copytree(project.path, tmp_path_factory.mktemp("worker") / "copy")
    theirs = (copy / "__flops__/test_a.json").read_bytes()
    project.write(source % 3, "test_b.py")
    result = project.spawn(
        "-p", "xdist.plugin", "--dist=load", f"--tx=popen//chdir={copy}", UPDATE, PRUNE
    )
    says(result, "Not recorded: test_b.py::test_m", "another copy of the tree")
    assert (project.recorded(), project.recorded("test_b")) == ({"test_m": 2}, {"test_m": 1})
    assert (result.ret, (copy / "__flops__/test_a.json").read_bytes()) == (1, theirs)
