"""An update records what passed, and loses nothing."""

import errno
import json
import os
import shlex
import subprocess
import sys

import pytest

from tests.project import PRUNE, UPDATE, fails, passes, says

TWO = """
    def test_one(flops): flops({"a": %d})
    def test_two(flops): flops({"a": %d})
"""


def test_an_update_records_within_tolerance_and_writes_only_changes(project):
    path = project.write(TWO % (1000, 1000)).record().baseline()
    resaved = (
        b"\xef\xbb\xbf"
        + json.dumps(json.loads(path.read_text()), indent=8, sort_keys=True)
        .replace("\n", "\r\n")
        .encode()
    )
    path.write_bytes(resaved)
    project.run("--flops-strict").assert_outcomes(passed=2)
    says(project.run(UPDATE, PRUNE), "No baseline file was changed")
    assert path.read_bytes() == resaved
    assert project.write(TWO % (1001, 1000)).record().recorded() == {
        "test_one": 1001,
        "test_two": 1000,
    }
    assert os.listdir(path.parent) == ["test_a.json"]


@pytest.mark.parametrize(
    "selection", [["-k", "one"], ["test_a.py::test_one"], ["--deselect", "test_a.py::test_two"]]
)
def test_unselected_tests_keep_their_entries(project, selection):
    project.write(TWO % (1, 1)).record().write(TWO % (2, 2)).record(PRUNE, *selection)
    assert project.recorded() == {"test_one": 2, "test_two": 1}


UNRECORDED = {
    "assertion": "def test_m(flops): flops(M); assert 0",
    "skip": "def test_m(flops): flops(M); pytest.skip()",
    "skip mark": "@pytest.mark.skip\ndef test_m(flops): flops(M)",
    "importorskip": "pytest.importorskip('no_such_module')",
    "xfail": "@pytest.mark.xfail\ndef test_m(flops): flops(M); assert 0",
    "xpass": "@pytest.mark.xfail\n@budget(tolerance='500%')\ndef test_m(flops): flops(M)",
    "strict xpass": "@pytest.mark.xfail(strict=True)\ndef test_m(flops): flops(M)",
    "collection error": "raise ImportError",
    "setup": "@pytest.fixture\ndef bad(flops): flops(M); 1 / 0\ndef test_m(bad): pass",
    "teardown": "def test_m(flops, request): flops(M); request.addfinalizer(lambda: 1 / 0)",
    "exit": "def test_m(flops): flops(M); pytest.exit('bye', 0)",
    "subtest": "def test_m(flops, subtests):\n flops(M)\n with subtests.test(): assert 0",
    "skipped subtest": "def test_m(flops, subtests):\n with subtests.test(): pytest.skip()",
}


@pytest.mark.parametrize("ending", UNRECORDED)
def test_a_test_that_does_not_pass_keeps_its_entry(project, ending):
    if "subtest" in ending and pytest.version_tuple < (9,):
        pytest.skip("subtests came with pytest 9")
    project.measure("{'a': 1}").record().write("M = {'a': 2}\n" + UNRECORDED[ending]).run(
        UPDATE, PRUNE
    )
    assert project.recorded() == {"test_m": 1}


@pytest.mark.parametrize(
    "ending",
    [
        "self.fail()",
        "self.skipTest('no')",
        "with self.subTest(): self.fail()",
        "self.addCleanup(self.fail)",
    ],
)
def test_a_testcase_that_does_not_pass_keeps_its_entry(project, ending):
    source = """
        @pytest.mark.usefixtures("flops")
        class Case(unittest.TestCase):
            def test_m(self):
                self.flops({"a": %d})
                %s
    """
    project.write(source % (1, "")).record().write(source % (2, ending)).run(UPDATE, PRUNE)
    assert project.recorded() == {"Case::test_m": 1}


@pytest.mark.parametrize(("stop", "flags"), [("assert 0", ["-x"]), ("raise KeyboardInterrupt", [])])
def test_a_run_that_stops_records_what_finished_and_prunes_nothing(project, stop, flags):
    project.write(TWO % (1, 1) + "    def test_gone(flops): flops({'a': 1})").record()
    project.write(
        (TWO % (2, 2)).replace("    def test_two", f"    def test_stop(): {stop}\n    def test_two")
    )
    says(project.run(UPDATE, PRUNE, *flags, no_reraise_ctrlc=True), "Nothing was pruned")
    assert project.recorded() == {"test_one": 2, "test_two": 1, "test_gone": 1}


def test_last_failed(project):
    project.write(TWO % (1, 1)).record().write(TWO % (2, 1)).run().assert_outcomes(
        passed=1, failed=1
    )
    passes(project.run("--lf", UPDATE, PRUNE))
    assert project.recorded() == {"test_one": 2, "test_two": 1}


def test_only_the_last_rerun_counts(project):
    project.write("""
        attempts = []
        def test_m(flops):
            attempts.append(1)
            flops.using(name=f"try{len(attempts)}")({"a": 1})
            flops({"a": len(attempts)})
            assert len(attempts) == 3
    """)
    project.record("-p", "pytest_rerunfailures", "--reruns=2")
    assert project.recorded() == {"test_m": 3, "test_m/try3": 1}


@pytest.mark.parametrize(
    "flaw",
    [
        "assert is_fine",
        "is_fine or flops.using(name='extra')({}); is_fine or 1 / 0",
        "request.addfinalizer(lambda: 1 / is_fine)",
        "with request.getfixturevalue('subtests').test(): assert is_fine",
    ],
)
def test_a_rerun_that_passes_is_recorded(project, flaw):
    if "subtest" in flaw and pytest.version_tuple < (9,):
        pytest.skip("subtests came with pytest 9")
    project.write(f"""
        attempts = []
        def test_m(flops, request):
            attempts.append(1)
            is_fine = len(attempts) == 2
            flops({{"a": len(attempts)}})
            {flaw}
    """)
    project.run(UPDATE, "-p", "pytest_rerunfailures", "--reruns=1")
    assert project.recorded() == {"test_m": 2}


def test_any_rootdir_and_working_directory(project, monkeypatch):
    project.write(TWO % (1, 1), "deep/er/test_a.py").record()
    assert (project.path / "deep/er/__flops__/test_a.json").exists()
    monkeypatch.chdir(project.path / "deep")
    project.run("--rootdir=er", "--confcutdir=..", PRUNE, "--flops-strict").assert_outcomes(
        passed=2
    )
    project.write(TWO % (2, 1), "deep/er/test_a.py")
    says(project.run(), f"{UPDATE} 'er/test_a.py::test_one'")


def test_a_test_that_changes_directory(project):
    project.write("def test_m(flops, tmp_path): os.chdir(tmp_path); flops({'a': 1})").record()
    assert project.recorded() == {"test_m": 1}


IDS = [
    "a/b",
    "a_b",
    "A_B",
    "a::b",
    "it's $(x) `y`",
    "[x]",
    "é😀",
    "",
    " ",
    "@g",
    "\n\x1b[31m",
    "\udc80",
    '"\\',
    "<<<<<<< a",
]


@pytest.mark.parametrize("raw", [False, True])
def test_ids_may_hold_any_characters(project, raw):
    project.write(f"""
        @pytest.mark.parametrize("size", range({len(IDS)}), ids={IDS!r})
        def test_m(flops, size): flops({{"a": size + 1}})
    """)
    option = "-o", f"disable_test_id_escaping_and_forfeit_all_rights_to_community_support={raw}"
    option += ("-pno:cacheprovider",)  # which cannot store a lone surrogate
    assert sorted(project.record(*option).recorded().values()) == list(range(1, len(IDS) + 1))
    project.run(*option, PRUNE, "--flops-prune-params", "--flops-strict").assert_outcomes(
        passed=len(IDS)
    )
    assert len(project.recorded()) == len(IDS)


def test_each_printed_command_updates_its_test(project):
    project.write(f"""
        @pytest.mark.parametrize("size", range({len(IDS)}), ids={IDS!r})
        def test_m(flops, size): flops({{"a": size}})
    """)
    lines = [line for line in project.run().outlines if line.startswith("If this is intended")]
    for done, line in enumerate(lines, start=1):
        passes(project.run(*shlex.split(line.partition(": pytest ")[2])))
        assert len(project.recorded()) == done
    assert len(lines) == len(IDS)


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda text: text[:99], "not valid JSON at line"),
        (lambda text: text.replace('"format": 2', '"format": 4'), "Upgrade pytest-flops"),
    ],
)
@pytest.mark.parametrize("flags", [[], [UPDATE, PRUNE]])
def test_an_unreadable_file_fails_its_tests_and_is_kept(project, damage, said, flags):
    path = project.measure("{'a': 1}").record().baseline()
    path.write_text(damaged := damage(path.read_text()))
    fails(project.run(*flags), "__flops__/test_a.json cannot be read", said)
    passes(project.measure("{'a': 1}", "baseline=False").run(*flags))
    (project.path / "test_a.py").unlink()
    project.run(*flags)
    assert path.read_text() == damaged


def test_a_full_disk_leaves_the_old_file_and_fails_the_run(project, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    project.measure("{'a': 1}").record().measure("{'a': 2}")
    monkeypatch.setattr(os, "fsync", full)
    result = project.run(UPDATE)
    says(result, "was left as it is", "No space left")
    assert (result.ret, project.recorded()) == (1, {"test_m": 1})
    assert os.listdir(project.baseline().parent) == ["test_a.json"]


def test_a_kill_during_the_write_leaves_the_old_file(project):
    project.measure("{'a': 1}").record()
    project.write("os.fsync = lambda descriptor: os._exit(9)\ndef test_m(flops): flops({'a': 2})")
    assert (project.spawn(UPDATE).ret, project.recorded()) == (9, {"test_m": 1})
    assert project.measure("{'a': 3}").record().recorded() == {"test_m": 3}
    assert os.listdir(project.baseline().parent) == ["test_a.json"]


def test_processes_that_update_one_file_keep_each_others_entries(project):
    # A slow write makes them overlap.
    project.write("""
        import time
        os.fsync = lambda descriptor: time.sleep(0.3)
        @pytest.mark.parametrize("size", range(4))
        def test_m(flops, size): flops({"a": size})
    """)
    command = [sys.executable, "-m", "pytest", "-p", "pytest_flops.plugin", UPDATE]
    runs = [subprocess.Popen([*command, f"test_a.py::test_m[{size}]"]) for size in range(4)]
    assert [run.wait() for run in runs] == [0] * 4
    assert project.recorded() == {f"test_m[{size}]": size for size in range(4)}
