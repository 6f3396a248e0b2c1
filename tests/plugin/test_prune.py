"""Pruning deletes what is certainly dead, and nothing else."""

import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.project import PRUNE, UPDATE, passes, recorded_in, says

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


GENERATED = "def pytest_pycollect_makeitem(collector, name, obj):\n" + (
    "    if name == 'CASES':\n"
    "        return [pytest.Function.from_parent(collector, name=n, callobj=f) for n, f in obj]\n"
)


def test_last_failed_neither_imports_nor_prunes_the_files_that_it_passes_over(project):
    with (project.path / "conftest.py").open("a") as conftest:
        conftest.write(f"\n{GENERATED}")
    cases = "CASES = [('test_made', lambda flops: flops({}) and None)]"
    project.write(f"open('imported', 'w').close()\n{cases}")
    project.write("def test_z(): assert os.path.exists('fixed')", "test_z.py").run(UPDATE)
    (project.path / "imported").rename("fixed")
    passes(project.run("--lf", PRUNE, "--flops-strict"))
    assert (project.recorded(), (project.path / "imported").exists()) == ({"test_made": 0}, False)


def test_a_test_that_this_machine_does_not_define_stays(project):
    source = KEPT + "if %s:\n def test_gpu(flops): flops({})\n class TestGpu:\n"
    source += "  def test_m(self, flops): flops({})"
    entries = project.write(source % True).record().recorded()
    passes(project.write(source % False).run(PRUNE, "--flops-strict"))
    assert (project.recorded(), len(entries)) == (entries, 3)


def test_doctests_that_share_the_baseline_stay(project):
    example = ">>> _ = getfixture('flops')({'a': 1})\n"
    project.write(f'{KEPT}def helper():\n    """\n    {example}    """')
    (project.path / "test_a.txt").write_text(example)
    entries = project.record("--doctest-modules").recorded()
    assert list(entries) == ["test_a.helper", "test_a.txt", "test_kept"]
    for arguments in (["test_a.py"], [], ["--doctest-glob=*.rst"]):
        assert project.run(PRUNE, *arguments).ret == 0
        assert project.recorded() == entries


def test_an_emptied_file_has_no_tests(project):
    project.write(KEPT).record()
    (project.path / "test_a.py").write_text("")
    project.run(PRUNE)
    assert project.recorded() == {}


@pytest.mark.parametrize("store", ["store", "a/__flops__"])
def test_a_shared_folder_loses_only_what_no_test_file_claims(project, store):
    (project.path / store).mkdir(parents=True)
    for name in "ab":
        project.write(KEPT, f"{name}/test_{name}.py")
        project.write(KEPT.replace("kept", name), f"{name}/test_both.py")
        if not (folder := project.path / name / "__flops__").exists():
            folder.symlink_to(f"../{store}")
    flags = "--import-mode=importlib", "--flops-strict"
    project.write(KEPT, "a/test_gone.py").record(*flags)
    (project.path / "a/test_gone.py").unlink()
    for selection in (["a"], ["b"], []):
        assert project.run(PRUNE, *flags, *selection).ret == 0
        assert {path.stem: recorded_in(path) for path in (project.path / store).iterdir()} == {
            "test_a": {"test_kept": 1},
            "test_b": {"test_kept": 1},
            "test_both": {"test_a": 1, "test_b": 1},
        }


def test_a_folder_outside_the_project_may_serve_other_projects(project, tmp_path_factory):
    (project.path / "__flops__").symlink_to(tmp_path_factory.mktemp("shared"))
    project.write(KEPT).write(KEPT, "test_theirs.py").record()
    (project.path / "test_theirs.py").unlink()
    passes(project.run(PRUNE))
    assert project.recorded("test_theirs") == {"test_kept": 1}


def test_pruning_a_format_1_file_keeps_the_other_entries(project):
    project.write(KEPT).record_in_format_1(test_kept=1, test_old=2)
    passes(project.run(PRUNE), "Pruned __flops__/test_a.json: test_old")
    passes(project.run("--flops-strict"))
    assert project.recorded() == {"test_kept": 1}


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
