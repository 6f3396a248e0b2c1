"""A user's project under `pytester`, on the fake engine."""

import importlib
import json
import textwrap
from pathlib import Path

from tests import fake_engine

UPDATE, PRUNE = "--flops-update-baseline", "--flops-prune"
PRELUDE = """import os, unittest, pytest
from pytest_flops import spec
budget = pytest.mark.flops_budget
"""

# pytester unloads whatever a run imports, so each run would import these again.
for _module in ("plugin.worker", "plugin.baselines", "plugin.inventory", "render.table"):
    importlib.import_module(f"pytest_flops.{_module}")


class Project:
    def __init__(self, pytester):
        self.pytester, self.path = pytester, pytester.path
        pytester.makeconftest(Path(fake_engine.__file__).read_text())
        pytester.makeini("[pytest]")

    def write(self, source, file="test_a.py"):
        path = self.path / file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(PRELUDE + textwrap.dedent(source), "utf-8")
        return self

    def measure(self, arguments, marker=""):
        """One test with one measurement."""
        return self.write(f"@budget({marker})\ndef test_m(flops):\n    flops({arguments})\n")

    def run(self, *arguments, **options):
        # On pytest 8.4, that plugin ends each run with five slow garbage collections.
        plugins = "-p", "pytest_flops.plugin", "-p", "no:unraisableexception"
        return self.pytester.runpytest_inprocess(*plugins, *arguments, **options)

    def spawn(self, *arguments):
        return self.pytester.runpytest_subprocess("-p", "pytest_flops.plugin", *arguments)

    def record(self, *arguments):
        assert self.run(UPDATE, *arguments).ret == 0
        return self

    def record_in_format_1(self, **sizes):
        """As the first release recorded `flops({"a": size})` in each of these tests."""

        def entry(size):
            line = {"forward": size, "backward": 2 * size}
            line |= {f"matmul_{which}": figure for which, figure in line.items()}
            fields = {"inputs": [], "training": None, "params": 10, "rules": 1, "libraries": {}}
            modules = {"": {"class": "", **line}, "a": {"class": "Layer", **line}}
            return {"model": {**fields, "reads_values": False, "depth": None, "modules": modules}}

        self.baseline().parent.mkdir(exist_ok=True)
        tests = {test: entry(size) for test, size in sizes.items()}
        self.baseline().write_text(json.dumps({"format": 1, "tests": tests}, indent=2))
        return self

    def baseline(self, stem="test_a"):
        return self.path / "__flops__" / f"{stem}.json"

    def recorded(self, stem="test_a"):
        """Each entry's forward FLOPs, by `test` or `test/name`."""
        return recorded_in(self.baseline(stem))


def recorded_in(path):
    tests = json.loads(path.read_bytes())["tests"] if path.exists() else {}
    return {
        test if name == "model" else f"{test}/{name}": entry["modules"][""]["forward"]
        for test, measurements in tests.items()
        for name, entry in measurements.items()
    }


def passes(result, *said):
    result.assert_outcomes(passed=1)
    assert result.ret == 0
    says(result, *said)


def fails(result, *said):
    result.assert_outcomes(failed=1)
    says(result, *said)


def says(result, *texts):
    output = " ".join(f"{result.stdout}\n{result.stderr}".split())
    assert [text for text in texts if text not in output] == []
