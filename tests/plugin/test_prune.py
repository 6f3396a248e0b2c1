"""Pruning deletes what is certainly dead, and nothing else."""

import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.project import PRUNE, UPDATE, passes, says

KEPT = "def test_kept(flops): flops({'a': 1})\n"


@pytest.mark.parametrize(
    ("before", "after", "dead", "why"),
    [
        ("def test_old(flops): flops({})", "", "test_old", "its test is gone"),
        (
            "class TestOld:\n def test_m(self, flops): flops({})",
            "",
            "TestOld::test_m",
            "its test is gone",
        ),
        ("def test_m(flops): flops({})", "def test_m(): pass", "test_m", "passed without taking"),
        (
            "def test_m(flops): flops({}); flops.using(name='old')({})",
            "def test_m(flops): flops({})",
            "test_m/old",
            "passed without taking",
        ),
    ],
)
def test_a_stale_entry_is_named_then_pruned(project, before, after, dead, why):
    entries = project.write(KEPT + before).record().recorded()
    project.write(KEPT + after)
    for flags in ([], [UPDATE], [UPDATE, "--flops-strict"]):
        result = project.run(*flags)
        says(result, "1 stale baseline entry", why, PRUNE)
        assert (result.ret, project.recorded()) == (0, entries)
    assert project.run("--flops-strict").ret == 1
    result = project.run(PRUNE, "--flops-strict")
    says(result, f"Pruned __flops__/test_a.json: {dead.partition('/')[0]}")
    del entries[dead]
    assert (result.ret, project.recorded()) == (0, entries)


def test_a_file_that_is_gone(project):
    project.write(KEPT).write(KEPT, "sub/test_b.py").record()
    (project.path / "sub/test_b.py").unlink()
    baseline = project.path / "sub/__flops__/test_b.json"
    passes(project.run(), "its test file is gone")
    passes(project.run(PRUNE, "test_a.py"))
    assert baseline.exists()
    passes(project.run(PRUNE), "Pruned sub/__flops__/test_b.json: test_kept")
    assert (baseline.exists(), project.recorded()) == (False, {"test_kept": 1})


def test_a_file_that_is_only_ignored_stays(project):
    project.write(KEPT).write(KEPT, "test_b.py").record()
    passes(project.run(PRUNE, "--ignore=test_b.py"))
    passes(project.run(PRUNE, "-o", "python_files=test_a.py", "--doctest-modules"))
    project.run(PRUNE, "-o", "python_functions=check_*")
    assert project.recorded() == project.recorded("test_b") == {"test_kept": 1}


def test_a_failure_anywhere_stops_pruning(project):
    project.write(KEPT + "def test_old(flops): flops({})").record().write(KEPT)
    for broken in ("def test_bad(): assert 0", "raise ImportError"):
        project.write(broken, "test_b.py").run(PRUNE, "--continue-on-collection-errors")
        assert "test_old" in project.recorded()


def test_a_class_that_was_not_collected_is_not_gone(project):
    project.write(KEPT + "class TestNet:\n def test_m(self, flops): flops({})").record()
    passes(project.run(PRUNE, "test_a.py::test_kept"))
    assert "TestNet::test_m" in project.recorded()


def test_missing_parameter_ids_need_their_own_flag(project):
    source = "@pytest.mark.parametrize('device', %s)\ndef test_m(flops, device): flops({})"
    project.write(source % ["cpu", "cuda"]).record().write(source % ["cpu"])
    passes(project.run("--flops-strict"))
    passes(project.run(PRUNE), "test_m[cuda] (--flops-prune-params deletes it)")
    assert list(project.recorded()) == ["test_m[cpu]", "test_m[cuda]"]
    passes(project.run(PRUNE, "--flops-prune-params"))
    assert list(project.recorded()) == ["test_m[cpu]"]


NAMES = ["test_x", "test_y", "test_z"]
ENDINGS = {
    "pass": "pass",
    "fail": "assert 0",
    "skip": "pytest.skip()",
    "stop": "raise KeyboardInterrupt",
}
runs = st.tuples(
    st.dictionaries(st.sampled_from(NAMES), st.sampled_from(["pass", "pass", *ENDINGS])),
    st.sets(
        st.sampled_from(
            [UPDATE, PRUNE, "-x", "--lf", "-knot test_y", "--deselect=test_a.py::test_x"]
        )
    ),
)


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(runs, min_size=1, max_size=4))
def test_no_sequence_of_runs_loses_a_live_entry(project, sequence):
    def write(endings, size):
        tests = (
            f"def {name}(flops): flops({{'a': {size}}}); {ENDINGS[end]}"
            for name, end in endings.items()
        )
        return project.write("\n".join(tests))

    for folder in ("__flops__", ".pytest_cache"):
        shutil.rmtree(project.path / folder, ignore_errors=True)
    write(dict.fromkeys(NAMES, "pass"), 1000).record()
    for size, (endings, flags) in enumerate(sequence, start=1001):
        before = project.recorded()
        result = write(endings, size).run(*flags, no_reraise_ctrlc=True)
        after = project.recorded()
        for name, old in before.items():
            may_change = UPDATE in flags and endings.get(name) == "pass"
            may_go = PRUNE in flags and name not in endings and result.ret in (0, 5)
            assert after.get(name) in {old, size if may_change else old, None if may_go else old}
