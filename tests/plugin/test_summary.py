"""What a run tells at its end, also of tests that skip or are expected to fail."""

import json
from xml.etree import ElementTree

import pytest

from tests.project import UPDATE, fails, passes, says

SKIPS = {
    "body": "def test_m(flops): flops(M); pytest.skip()",
    "import": "def test_m(flops): flops(M); pytest.importorskip('no_such_module')",
    "fixture": "@pytest.fixture\ndef net(flops): flops(M); pytest.skip()\ndef test_m(net): pass",
    "unittest": "@pytest.mark.usefixtures('flops')\nclass Case(unittest.TestCase):\n"
    " def test_m(self): self.flops(M); self.skipTest('no')",
}
EXPECTED_FAILURES = {
    "call": "def test_m(flops): flops(M); pytest.xfail()",
    "mark": "@pytest.mark.xfail\ndef test_m(flops): flops(M)",
    "other reason": "@pytest.mark.xfail\ndef test_m(flops): flops(M); assert 0",
}


def with_ceiling(project, size, source):
    return project.write(f"pytestmark = budget(5)\nM = {{'a': {size}}}\n{source}")


@pytest.mark.parametrize("place", SKIPS)
def test_a_skip_does_not_excuse_a_broken_ceiling(project, place):
    result = with_ceiling(project, 5, SKIPS[place]).run("--flops-strict")
    result.assert_outcomes(skipped=1)
    says(result, "1 measurement, all within budget")
    result = with_ceiling(project, 6, SKIPS[place]).run()
    says(result, "forward is 6", "skipped itself after")
    assert result.ret == 1


def test_growth_before_a_skip_is_a_note(project):
    project.measure("{'a': 100}").record().write("M = {'a': 200}\n" + SKIPS["body"])
    result = project.run()
    result.assert_outcomes(skipped=1)
    says(result, "test_m was skipped: forward grew")


@pytest.mark.parametrize("way", EXPECTED_FAILURES)
def test_an_expected_failure_tells_its_broken_ceiling(project, way):
    result = with_ceiling(project, 6, EXPECTED_FAILURES[way]).run("--flops-strict")
    result.assert_outcomes(xfailed=1)
    says(result, "test_m is expected to fail: forward is 6")
    assert result.ret == 0


OTHER_FAILURES = {
    "assertion": "def test_m(flops): flops(M); assert 0",
    "fail": "def test_m(flops): flops(M); pytest.fail('no')",
    "fixture": "@pytest.fixture\ndef net(flops): flops(M); assert 0\ndef test_m(net): pass",
    "unittest": "@pytest.mark.usefixtures('flops')\nclass Case(unittest.TestCase):\n"
    " def test_m(self): self.flops(M); self.fail()",
}


@pytest.mark.parametrize("way", OTHER_FAILURES)
def test_a_test_that_fails_by_itself_also_tells_its_broken_ceiling(project, way):
    says(with_ceiling(project, 6, OTHER_FAILURES[way]).run(), "flops also found", "forward is 6")
    result = with_ceiling(project, 5, OTHER_FAILURES[way]).run(UPDATE)
    assert "flops also found" not in result.stdout.str()
    assert (result.ret, project.recorded()) == (1, {})


def test_the_gates_own_failure_is_told_once(project):
    result = project.measure("{'a': 6}", "5").run("-rN")
    assert result.stdout.str().count("forward is 6") == 1


def test_a_known_regression_stays_expected_during_an_update(project):
    source = "@pytest.mark.xfail(%s, strict=True, reason='')\ndef test_m(flops): flops({'a': 2})"
    result = project.measure("{'a': 1}").record().write(source % True).run(UPDATE)
    result.assert_outcomes(xfailed=1)
    says(result, "Not recorded: test_a.py::test_m", "Remove its xfail mark")
    assert project.recorded() == {"test_m": 1}
    assert project.write(source % False).record().recorded() == {"test_m": 2}


def test_a_fixture_that_is_asked_for_late_is_checked_too(project):
    project.write("def test_m(request): request.getfixturevalue('flops')({'a': 1})")
    fails(project.run(), "no baseline")


def test_an_update_gives_each_change_in_percent(project):
    project.measure("{'a': 1000}").record().measure("{'a': 1004}, params=11")
    passes(project.run(UPDATE), "1 changed", "test_m: forward +0.4%", "weight_bytes +10.0%")


def test_a_format_1_entry_is_left_alone_and_one_line_says_what_it_lacks(project):
    project.write("def test_a(flops): flops({'a': 1})\ndef test_b(flops): flops({'a': 2})")
    content = project.record_in_format_1(test_a=1, test_b=2).baseline().read_bytes()
    result = project.run("--flops-strict")
    (line,) = (line for line in result.outlines if "weight_bytes" in line)
    assert line.startswith("2 baseline entries lack")
    assert (result.ret, project.baseline().read_bytes()) == (0, content)
    project.record("test_a.py::test_a")
    says(project.run("--flops-strict"), "1 baseline entry lacks")
    assert project.recorded() == {"test_a": 1, "test_b": 2}
    assert "not compared" not in project.record().run().stdout.str()


def test_remarks_are_told_once_and_never_fail(project):
    project.write("""
        @pytest.mark.parametrize("size", range(3))
        def test_m(flops, size):
            flops({"a": size}, remarks=["It assumed this."], unknown={"peak_bytes": "no trace"})
    """)
    result = project.record().run("--flops-strict")
    says(result, "test_m[0] and 2 more: It assumed this.", "no trace")
    assert (result.ret, result.stdout.str().count("It assumed this.")) == (0, 1)


@pytest.mark.parametrize(
    ("setting", "has_weights"), [("weight_bytes, host_syncs", True), ("none", False)]
)
def test_flops_track_narrows_what_is_recorded(project, setting, has_weights):
    project.measure("{'a': 1}").record("-o", f"flops_track={setting}")
    entry = json.dumps(json.loads(project.baseline().read_text())["tests"])
    assert ("weight_bytes" in entry, "moved_bytes" in entry) == (has_weights, False)
    says(project.run("-o", "flops_track=peak"), "flops_track", "peak_bytes")


def test_junit_properties_can_be_turned_off(project):
    def properties(*flags):
        project.run("--junitxml=junit.xml", *flags)
        found = ElementTree.parse(project.path / "junit.xml").iter("property")
        return {item.get("name"): item.get("value") for item in found}

    project.measure("{'a': 1}, params=7", "baseline=False")
    assert properties()["flops.model.weight_bytes"] == str(4 * 7)
    assert properties("-o", "flops_junit_properties=false") == {}


def test_the_markers_help_names_every_argument(project):
    from pytest_flops.gate.budget import _PARSERS

    (text,) = (line for line in project.run("--markers").outlines if "flops_budget(" in line)
    named = text.partition("(")[2].partition(")")[0].replace("=None, *", "").split(", ")
    assert set(named) == {*_PARSERS, "name"}
