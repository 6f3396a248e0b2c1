"""Each reason to fail, on both sides of its boundary."""

import pytest

from pytest_flops.costs.formulas import RULES_VERSION
from tests.project import UPDATE, fails, passes, says


@pytest.mark.parametrize(
    ("which", "figure"), [("forward", 1007), ("backward", 2000), ("total", 3007), ("params", 10)]
)
def test_a_ceiling_may_be_reached(project, which, figure):
    passes(project.measure("{'a': 1000}, other=7", f"{which}={figure}, baseline=False").run())
    project.measure("{'a': 1000}, other=7", f"{which}={figure - 1}, baseline=False")
    fails(
        project.run(),
        f"{which} is {figure:,}, over its ceiling of {figure - 1:,}",
        f"raise {which}=",
    )


@pytest.mark.parametrize("marker", ["1000, metric='matmul'", "'0.5 KMACs'"])
def test_matmul_ceilings_ignore_other_work(project, marker):
    passes(project.measure("{'a': 1000}, other=7", f"{marker}, baseline=False").run())
    fails(
        project.measure("{'a': 1001}", f"{marker}, baseline=False").run(), "forward matmul is 1,001"
    )


def test_module_ceilings_hold_for_each_match(project):
    model = "{'layers.0.attn': 300, 'layers.1.attn': 300, 'layers.2.attn': 10, 'head': 900}"
    marker = "modules={{'layers.*.attn': {}, '**.head': {{'backward': 1800}}}}, baseline=False"
    passes(project.measure(model, marker.format(300)).run())
    fails(project.measure(model, marker.format(299)).run(), "layers.{0..1}.attn 299 300")


def test_a_pattern_that_matches_nothing_fails(project):
    project.measure("{'layers.0.attn': 1}", "modules={'layers.attn': '1G'}, baseline=False")
    fails(project.run(), "'layers.attn' in modules= matches no module", "Did you mean")


@pytest.mark.parametrize(
    "marker", ["backward='1G'", "total='1G'", "modules={'a': {'backward': 1}}"]
)
def test_a_ceiling_needs_its_pass(project, marker):
    project.measure("{'a': 1}, backward=None", f"{marker}, baseline=False")
    fails(project.run(), "the backward pass was not counted")


@pytest.mark.parametrize(
    ("limit", "check"), [("{'seq': 2}", passes), ("{'seq': 1}", fails), ("{'sq': 2}", fails)]
)
def test_max_order(project, limit, check):
    project.write(f"""
        @budget(max_order={limit}, baseline=False)
        def test_m(flops):
            model = lambda seq: {{"mlp": 10**9 * seq, "layers.0.attn": seq**2}}
            flops.using(dims={{"seq": 4}})(model, spec("seq"))
    """)
    said = {
        "{'seq': 1}": ["order 2, over its max_order of 1", "order layers.0.attn 2 Make"],
        "{'sq': 2}": ["Did you mean 'seq'"],
    }
    check(project.run(), *said.get(limit, []))


@pytest.mark.parametrize("source", ["@budget\ndef test_m(): pass", "def test_m(flops): pass"])
@pytest.mark.parametrize("flags", [[], [UPDATE]])
def test_measuring_nothing_fails(project, source, flags):
    fails(project.write(source).run(*flags), "measured nothing")


def test_a_misspelt_name_fails(project):
    project.measure("{'a': 1}", "1, name='modle'")
    fails(project.run(UPDATE), "name='modle'", "Did you mean 'model'")


def test_hidden_work_fails_until_it_is_allowed(project):
    project.measure("{'a': 1}, hidden=['lib::flash']")
    fails(project.run(UPDATE), "@register_cost('lib::flash')", "allow_uncounted=['lib::flash']")
    assert project.recorded() == {}
    for name in ("lib::flash", "lib.flash", "flash"):
        passes(
            project.measure("{'a': 1}, hidden=['lib::flash']", f"allow_uncounted=['{name}']").run(
                UPDATE
            )
        )
    fails(project.measure("{'a': 1}, hidden=['lib::flash']", "allow_uncounted=['other']").run())


def test_ceilings_hold_while_updating(project):
    fails(project.measure("{'a': 2}", "forward=1").run(UPDATE), "over its ceiling")
    assert project.recorded() == {}


def test_no_baseline(project):
    fails(project.measure("{'a': 1}").run(), "no baseline", f"pytest {UPDATE} 'test_a.py::test_m'")
    assert not project.baseline().parent.exists()
    passes(project.record().run(), "1 measurement, all within budget")


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("spec(2, 4), training=True", "input shapes differ from the baseline's: (2, 8) -> (2, 4)"),
        ("training=True", "(2, 8) -> none"),
        ("spec(2, 8), training=False", "in eval mode, and the baseline was recorded in train mode"),
        ("spec(2, 8), training=True, backward=None", "counted passes differ"),
    ],
)
def test_a_different_setting_fails(project, arguments, said):
    project.measure("{'a': 100}, spec(2, 8), training=True").record()
    fails(project.measure(f"{{'a': 50}}, {arguments}").run(), said)
    passes(project.measure("{'a': 100}, spec(2, 8, dtype='bfloat16'), training=True").run())


@pytest.mark.parametrize(
    ("marker", "allowed"),
    [("", 1), ("tolerance=0.03", 3), ("tolerance='7%'", 7), ("tolerance=0", 0)],
)
def test_growth_equal_to_the_tolerance_passes(project, marker, allowed):
    unit = 10**20  # beyond what a float can tell apart
    project.measure(f"{{}}, other={100 * unit}").record()
    passes(project.measure(f"{{}}, other={(100 + allowed) * unit}", marker).run())
    fails(
        project.measure(f"{{}}, other={(100 + allowed) * unit + 1}", marker).run(), "forward grew"
    )


def test_backward_growth_alone_fails(project):
    project.measure("{'a': (100, 200)}").record()
    passes(project.measure("{'a': (100, 202)}").run())
    fails(
        project.measure("{'a': (100, 203)}").run(), "backward grew 200 -> 203 (+1.5%, tolerance 1%)"
    )


def test_the_matmul_metric_ignores_other_growth(project):
    project.measure("{'a': 100}").record()
    passes(project.measure("{'a': 100}, other=50", "metric='matmul'").run())


def test_a_group_fails_past_a_tenth_of_the_whole_allowance(project):
    project.measure("{'body': 99_000, 'head': 1000}, backward=None").record()
    passes(project.measure("{'body': 99_000, 'head': 1100}, backward=None").run())
    result = project.measure("{'body': 99_000, 'head': 1101}, backward=None").run()
    fails(result, "forward matmul of head grew 1.00 K -> 1.10 K (+10.1%, tolerance 1%)")


def test_a_group_must_also_pass_the_tolerance(project):
    project.measure("{'a': 50_000, 'b': 50_000}").record()
    passes(project.measure("{'a': 50_500, 'b': 49_500}").run())
    fails(project.measure("{'a': 50_501, 'b': 49_499}").run(), "matmul of a grew")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("{'net.0': 100, 'net.1': 900}", "{'net.1': 100, 'net.3': 900}"),
        ("{'Dense_0': 100, 'Dense_1': 900}", "{'Dense_0': 900, 'Dense_1': 100}"),
        (
            "{'experts.0.up': 100, 'experts.1.up': 900}",
            "{'experts.0.up': 600, 'experts.2.up': 400}",
        ),
        ("{'net.old': 100}", "{'net.new': 100}"),
    ],
    ids=["renumbered", "swapped", "routed", "renamed"],
)
def test_moved_work_raises_no_alarm(project, before, after):
    project.measure(before).record()
    passes(project.measure(after).run("--flops-strict"))


def test_a_new_group_is_held_through_its_parent(project):
    project.measure("{'body': 99_000, 'head.a': 1000}").record()
    result = project.measure("{'body': 99_000, 'head.a': 1000, 'head.b': 500}").run()
    fails(result, "matmul of head grew", "head.b - 500 new")


def test_the_message(project):
    def model(conv2, extra):
        layers = {
            f"layer3.{i}.{name}": f
            for i in range(6)
            for name, f in (("conv1", 10**9), ("conv2", conv2))
        }
        return f"{layers | {'fc': 820 * 10**6 + extra}}, backward=None"

    project.measure(model(231_666_667, 0)).record()
    result = project.measure(model(346_666_667, 2), "tolerance='2%'").run()
    result.stdout.fnmatch_lines(
        [
            "forward grew 8.21 G -> 8.90 G (+8.4%, tolerance 2%)",
            "  module                 baseline       now    change",
            "  layer3.{0..5}.conv2      1.39 G    2.08 G    +49.6%",
            f"If this is intended: pytest {UPDATE} 'test_a.py::test_m'",
            "=* flops =*",
        ],
        consecutive=True,
    )


def test_repeats_that_changed_differently_are_not_folded(project):
    project.measure("{'net.0': 100, 'net.1': 100, 'net.2': 100}, backward=None").record()
    result = project.measure("{'net.0': 110, 'net.1': 300, 'net.2': 110}, backward=None").run()
    fails(result, "net.1 100 300 +200.0% net.{0,2} 200 220 +10.0%")


def test_an_inserted_layer_is_told_from_those_that_it_renumbers(project):
    project.measure("{'net.0': 100, 'net.1': 900}, backward=None").record()
    result = project.measure("{'net.0': 100, 'net.1': 55, 'net.2': 900}, backward=None").run()
    fails(result, "change net.1 - 55 new If this")


@pytest.mark.parametrize(
    ("arguments", "note"),
    [
        ("{'a': 489, 'b': 500}", "forward dropped 1.00 K -> 989 (-1.1%, tolerance 1%)"),
        ("{'a': (500, 0), 'b': 500}", "the backward pass of a vanished"),
        ("{'a': 500, 'b': 500}, params=9", "the parameter count changed: 10 -> 9"),
        ("{'a': 500, 'b': 500}, unruled=['aten::odd']", "aten::odd in (model) was not counted"),
    ],
)
def test_notes_fail_only_when_strict(project, arguments, note):
    project.measure("{'a': 500, 'b': 500}").record()
    project.measure(arguments)
    passes(project.run("-W", "error"), f"note: test_a.py::test_m: {note}")
    fails(project.run("--flops-strict"), note)
    fails(project.run("-o", "flops_strict=true"), note)


def test_a_drop_within_the_tolerance_is_no_note(project):
    project.measure("{'a': 1000}").record()
    passes(project.measure("{'a': 990}").run("--flops-strict"))


def test_an_upgrade_excuses_only_work_outside_matmul(project):
    project.measure("{'a': 1000}, libraries={'torch': '2.13'}").record()
    newer = "libraries={'torch': '2.14'}"
    passes(
        project.measure(f"{{'a': 1000}}, other=500, {newer}").run(), "note:", "torch 2.13 -> 2.14"
    )
    passes(project.measure(f"{{'a': 1000}}, {newer}").run("--flops-strict"))
    fails(project.measure(f"{{'a': 1011}}, {newer}").run(), "torch 2.13 -> 2.14")
    fails(project.measure("{'a': 1000}, other=500, libraries={'torch': '2.13'}").run())


def test_a_failure_gives_its_circumstances(project):
    baseline = project.measure("{'a': 100}, reads_values=True").record().baseline()
    baseline.write_text(baseline.read_text().replace(f'"rules": {RULES_VERSION}', '"rules": 0'))
    passes(project.run("--flops-strict"))
    result = project.measure("{'a': 200}, reads_values=True", "forward=150").run()
    says(result, "over its ceiling", "forward grew", "version 0 of", "seed the weights")


def test_depth(project):
    project.measure("{'a.x.y': 100, 'b': 100}", "depth=1").record()
    assert '"a.x"' not in project.baseline().read_text()
    passes(project.measure("{'a.z': 100, 'b': 100}").run("--flops-strict"))
    fails(project.measure("{'a.z': 150, 'b': 50}").run(), "a 100 150 +50.0%")
    passes(project.measure("{'a.z': 150, 'b': 50}", "depth=0").run())
