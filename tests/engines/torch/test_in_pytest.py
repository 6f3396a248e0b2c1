"""The fixture on real models, in a process of its own."""

MODEL = """
    import pytest, torch
    from pytest_flops import spec

    def test_counted(flops):
        flops(torch.nn.Sequential(torch.nn.Linear(8, {0}), torch.nn.Linear({0}, 8)), spec(4, 8))

    def test_watched(flops):
        model = torch.nn.Sequential(torch.nn.Linear(8, {0}))
        with flops.watch(model):
            model(torch.ones(4, 8)).sum().backward()
"""


def test_a_wider_layer_is_named(pytester):
    pytester.makepyfile(test_net=MODEL.format(16))
    flags = "-pno:asyncio", "-Werror", "-Wignore:Failed to initialize NumPy"
    pytester.runpytest_subprocess("--flops-update-baseline", *flags).assert_outcomes(passed=2)
    pytester.makepyfile(test_net=MODEL.format(160))
    result = pytester.runpytest_subprocess(*flags)
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines(["forward grew*", "  0 *+900.0%"] * 2)


def test_counts_survive_pytesters_unloading_of_modules(pytester):
    pytester.makepyfile(f"""
        import torch

        def test_twice(pytester):
            pytester.makepyfile(test_net={MODEL.format(16)!r})
            for _ in range(2):
                pytester.runpytest("--flops-update-baseline").assert_outcomes(passed=2)
    """)
    pytester.runpytest_subprocess("-ppytester").assert_outcomes(passed=1)
