"""The marker, the fixture and the options."""

import subprocess
import sys

import pytest

from tests.project import UPDATE, fails, passes, says


def test_the_closest_marker_wins_for_each_argument(project):
    project.write("""
        pytestmark = budget(forward=1, params=10, baseline=False)

        @budget(forward=2)
        class Base: pass

        @budget(forward=3)
        class TestNet(Base):
            @pytest.mark.parametrize("size", [3, 4])
            def test_class(self, flops, size): flops({"a": size})

            @budget(forward=4)
            @pytest.mark.parametrize("size", [4, 5, pytest.param(6, marks=budget(6))])
            def test_function(self, flops, size): flops({"a": size})

            def test_inherits_params(self, flops): flops({"a": 1}, params=11)

            @budget(forward=None)
            def test_lifted(self, flops): flops({"a": 99})
    """)
    result = project.run("-rf")
    result.assert_outcomes(passed=4, failed=3)
    says(result, "::test_class[4]", "::test_function[5]", "::test_inherits_params")


def test_named_markers(project):
    source = """
        @budget(forward=5, name="decode")
        @budget(forward=100, baseline=False)
        def test_m(flops):
            flops.using(name="prefill")({"a": 100})
            flops.using(name="decode")({"a": %d})
    """
    passes(project.write(source % 5).run())
    fails(project.write(source % 6).run(), "decode: forward is 6")


def test_a_repeated_name_is_an_error(project):
    project.write("def test_m(flops): flops({}); flops({})")
    fails(project.run(UPDATE), "already has a measurement named 'model'", "name='decode'")


@pytest.mark.parametrize(
    ("marker", "said"),
    [
        ("'4,2G'", "decimals take a point"),
        ("tolerance=5", "write '5%' or 0.05"),
        ("forwrad=1", "Did you mean 'forward'?"),
        ("1, 2", "Only the forward ceiling"),
        ("metric='macs'", "'all' or 'matmul'"),
        ("modules={'a': {'backwards': 1}}", "Did you mean 'backward'?"),
        ("max_order=1", "such as {'seq': 1}"),
        ("depth=-1", "0 or more"),
        ("peak_byte='1 GiB'", "Did you mean 'peak_bytes'?"),
        ("peak_bytes='3 GFLOPs'", "GiB"),
        ("forward='1 GiB'", "bytes"),
        ("modules={'a': {'activations': 1}}", "activation_bytes"),
        ("modules={'a': {'peak_bytes': 1}}", "only the whole model has it"),
        ("matmul_by_dtype={'fp32': 0}", "such as 'float32'"),
        ("track=['peak']", "peak_bytes"),
    ],
)
def test_a_bad_marker_names_the_fix(project, marker, said):
    result = project.measure("{'a': 1}", marker).run(UPDATE)
    result.assert_outcomes(errors=1)
    says(result, said)


def test_the_fixture_brings_its_marker(project):
    project.write("""
        @pytest.fixture
        def indirect(flops): return flops

        def test_direct(flops): assert 0
        def test_indirect(indirect): assert 0

        @pytest.mark.parametrize("flops", [1])
        def test_a_parameter_of_that_name(flops): pass
    """)
    project.run("-m", "not flops_budget", "--strict-markers").assert_outcomes(
        passed=1, deselected=2
    )


def test_other_ways_to_the_fixture(project):
    project.write("""
        @pytest.fixture
        def report(flops): return flops({"a": 1})

        def test_in_a_fixture(report): assert report.forward == 1
        def test_on_request(request): request.getfixturevalue("flops")({"a": 2})

        @pytest.mark.usefixtures("flops")
        class Case(unittest.TestCase):
            def test_it(self): self.flops({"a": 3})

        @pytest.mark.asyncio
        async def test_async(flops): flops({"a": 4})
    """)
    asyncio = "-p", "pytest_asyncio.plugin", "-o", "asyncio_default_fixture_loop_scope=function"
    project.run(*asyncio).assert_outcomes(failed=4)
    assert project.record(*asyncio).recorded() == {
        "test_in_a_fixture": 1,
        "test_on_request": 2,
        "Case::test_it": 3,
        "test_async": 4,
    }
    project.run(*asyncio).assert_outcomes(passed=4)


def test_measuring_after_the_test_is_an_error(project):
    project.write("def test_m(flops, request): flops({}); request.addfinalizer(lambda: flops({}))")
    says(project.run(UPDATE), "test has ended")
    assert project.recorded() == {}


KEYS = "tolerance", "metric", "depth", "allow_uncounted", "strict"
TYPED = "0.1", '"matmul"', "0", '["x", "y"]', "true"
SETTINGS = {
    "ini": ("pytest", ("0.1", "matmul", "0", "x, y", "true")),
    "ini_options": ("tool.pytest.ini_options", TYPED),
    "native": ("tool.pytest", TYPED),
    "native text": ("tool.pytest", ('"10%"', '"matmul"', '"0"', '"x y"', '"true"')),
}


@pytest.mark.parametrize("style", SETTINGS)
def test_ini_keys(project, style):
    if "native" in style and pytest.version_tuple < (9,):
        pytest.skip("native TOML came with pytest 9")
    (project.path / "tox.ini").unlink()
    table, values = SETTINGS[style]
    lines = [f"flops_{key} = {value}" for key, value in zip(KEYS, values, strict=True)]
    file = project.path / ("pytest.ini" if style == "ini" else "pyproject.toml")
    file.write_text("\n".join([f"[{table}]", *lines]))
    project.measure("{'a': 100}, hidden=['x', 'y']").record()
    assert '"a"' not in project.baseline().read_text()
    passes(project.measure("{'a': 110}, other=99").run())
    fails(project.measure("{'a': 111}").run(), "tolerance 10%")
    fails(project.measure("{'a': 110}", "tolerance='5%'").run())
    fails(project.measure("{'a': 50}").run(), "--flops-strict")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["-o", "flops_tolerance=5"], "flops_tolerance='5' is ambiguous"),
        (["-o", "flops_depth=deep"], "flops_depth='deep'"),
        (["-o", "flops_strict=maybe"], "flops_strict"),
        (["--flops-report=htlm"], "Did you mean 'html'?"),
        (["--flops-report=json:__flops__/test_a.json"], "is for baselines"),
        (["--flops-prune-params"], "Give both"),
    ],
)
def test_bad_options_are_usage_errors(project, arguments, said):
    result = project.run(*arguments)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    says(result, said)


def test_a_suite_without_budgets_hears_nothing(project):
    result = project.write("def test_plain(): pass").run("-q")
    passes(result)
    assert "flops" not in result.stdout.str()


def test_loading_the_plugin_imports_nothing_heavy():
    heavy = {"torch", "jax", "flax", "numpy", "sympy", "rich", "jinja2", "filelock"}
    code = "import sys, pytest_flops.plugin; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert heavy & set(loaded.stdout.split()) == set()
    assert "pytest_flops.plugin" in loaded.stdout.split()
