"""Naming a device and setting tolerances in the ini file, and how a failure then opens."""

import json

import pytest

from tests.project import fails, passes, says


def timed(milliseconds):
    sets = {"a": {"seconds.arithmetic": milliseconds * 10**6}, "": {"reserved_bytes": 71 << 30}}
    return f"{{'a': 100}}, sets={sets}"


def device_of(project):
    return json.loads(project.baseline().read_text())["tests"]["test_m"]["model"].get("device")


def test_a_failure_opens_with_the_time_and_the_memory(project):
    project.pytester.makeini("[pytest]\nflops_device = h100")
    passes(project.measure(timed(412)).record().run("--flops-strict"))
    result = project.measure(timed(468)).run()
    result.stdout.fnmatch_lines(
        ["_* test_m _*", "412 ms -> 468 ms on an H100; 71.0 of 80 GiB (estimates): seconds grew *"],
        consecutive=True,
    )
    project.measure(timed(468), "seconds='450 ms'")
    fails(project.run(), "(estimates): seconds grew 412 ms", "seconds is 468 ms, over")
    project.measure(timed(468), "seconds='350 ms', baseline=False")
    fails(project.run(), "468 ms on an H100; 71.0 of 80 GiB (estimates): seconds is 468 ms, over")


@pytest.mark.parametrize(
    ("text", "recorded"),
    [
        ("h100, memory=94 GiB, node_size=4", f"h100, memory={94 << 30}, node_size=4"),
        ("tpu-v5p", "tpu-v5p"),
        ("cuda", None),
    ],
)
def test_the_baseline_records_the_ini_files_device(project, text, recorded):
    project.measure("{'a': 100}").record("-o", f"flops_device={text}")
    assert device_of(project) == recorded


def test_a_count_may_name_another_device(project):
    project.write("def test_m(flops): flops.using(device='a100')({'a': 100})")
    assert device_of(project.record("-o", "flops_device=h100")) == "a100"


@pytest.mark.parametrize(
    ("text", "said"),
    [("h1000", "Did you mean 'h100'"), ("h100, memory=lots", "'94 GiB'"), ("h100, 94", "memory")],
)
def test_an_unusable_device_names_the_fix(project, text, said):
    result = project.measure("{'a': 100}").run("-o", f"flops_device={text}")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    says(result, "flops_device", said)


@pytest.mark.parametrize(
    "setting",
    [
        "'backward=10%'",
        "{backward = '10%', peak_bytes = 0.01}",
    ],
)
def test_a_markers_tolerances_add_to_those_of_the_ini_file(project, setting):
    (project.path / "tox.ini").unlink()
    project.pytester.makepyprojecttoml(f"[tool.pytest.ini_options]\nflops_tolerance = {setting}")
    project.measure("{'a': 100}").record()
    passes(project.measure("{'a': 110}", "tolerance={'forward': '10%'}").run())
    fails(project.measure("{'a': 110}").run(), "forward grew")
    fails(project.measure("{'a': (100, 220)}", "tolerance='9%'").run(), "backward grew")


def test_every_run_says_that_the_libraries_differ(project):
    project.measure("{'a': 100}, libraries={'torch': '2.6'}").record()
    remarks = [f"Remark {index}." for index in range(20)]
    project.measure(f"{{'a': 100}}, libraries={{'torch': '2.13'}}, remarks={remarks}")
    passes(project.run("--flops-strict"), "libraries differ from the baseline's: torch 2.6 -> 2.13")
