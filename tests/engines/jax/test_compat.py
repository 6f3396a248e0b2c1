"""What the engine relies on in private APIs, so that a change there fails here first."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

from pytest_flops.engines.jax import compat
from pytest_flops.engines.jax.adapters import compat as library_compat
from pytest_flops.engines.shared.patching import Patches


def traced(function, *arguments):
    return compat.opened(jax.make_jaxpr(function)(*arguments or [1.0]))


def names(jaxpr):
    return [eqn.primitive.name for eqn in jaxpr.eqns]


def test_editing_and_evaluating_a_jaxpr():
    jaxpr = traced(lambda x: (jax.lax.neg(jax.lax.sin(x)), jax.lax.cos(x)))
    live = compat.without_dead_code(jaxpr, [True, False])
    assert names(live) == ["sin", "neg"]
    cut = compat.with_body(live, [*live.invars, *live.eqns[0].outvars], live.eqns[1:])
    assert compat.evaluate(cut, [], [0.0, 5.0]) == [-5.0]


def test_where_a_jaxpr_comes_from():
    (call,) = traced(lambda key: jax.random.normal(key), jax.random.key(0)).eqns
    assert compat.function_name(call.params["jaxpr"]) == "_normal"
    assert "/jax/_src/random" in compat.source_file(call.params["jaxpr"])


def test_a_scope_keeps_its_identity_through_a_gradient():
    entered = []

    @jax.named_scope("part")
    def function(x):
        assert isinstance(x, jax.core.Tracer)
        entered.append(compat.current_stack()[-1])
        return jax.lax.sin(x)

    stack = compat.stack_of(traced(jax.grad(function)).eqns[-1])
    assert [(entry.name, compat.is_scope(entry)) for entry in stack] == [
        ("transpose", False),
        ("jvp", False),
        ("part", True),
    ]
    assert stack[-1] is entered[0]


def test_the_axes_of_a_shard_map():
    mesh = AbstractMesh((2, 3), ("a", "b"), (AxisType.Auto,) * 2)
    mapped = jax.shard_map(jnp.sin, mesh=mesh, in_specs=P("b"), out_specs=P("b"), axis_names={"b"})
    assert compat.manual_shards(traced(mapped, jnp.ones(6)).eqns[-1]) == [3]


def test_a_high_level_primitive_expands():
    hijax = pytest.importorskip("jax.experimental.hijax")

    class Sine(getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive):
        def __init__(self, aval):
            self.in_avals, self.out_aval, self.params = (aval,), aval, {}
            super().__init__()

        def expand(self, x):
            return jax.lax.sin(x)

    (call,) = traced(lambda x: Sine(jax.typeof(x))(x)).eqns
    assert (call.primitive.name, names(compat.opened(compat.expanded(call)))) == (
        "call_hi_primitive",
        ["sin"],
    )


def test_linen_patches():
    paths = []

    class Child(nn.Module):
        @nn.compact
        def __call__(self, x, _=None):
            paths.append((self.path, library_compat.is_rehearsing()))
            return x * self.param("scale", lambda key: pytest.fail("traced again")), None

    def siblings(parent, x):
        jitted = nn.jit(Child)
        return jitted(name="b")(jitted(name="a")(x)[0])

    variables = {"params": {name: {"scale": 2.0} for name in "ab"}}
    with Patches() as patches:
        library_compat.tell_jitted_siblings_apart(patches)
        library_compat.skip_parameter_checks(patches)
        parent = type("Parent", (nn.Module,), {"__call__": nn.compact(siblings)})
        assert parent().apply(variables, 1.0)[0] == 4
        scanned = nn.scan(Child, variable_axes={"params": 0}, length=2)
        scanned().apply({"params": {"scale": jnp.ones(2)}}, jnp.ones(()), None)
    assert paths[:2] == [(("a",), False), (("b",), False)]
    assert [is_rehearsal for _, is_rehearsal in paths[2:]].count(False) == 1


def test_an_equinox_label_survives_flattening():
    eqx = pytest.importorskip("equinox")
    module = eqx.nn.Identity()
    library_compat.attach_to_equinox(module, "label")
    assert library_compat.attached_to_equinox(jax.tree.map(abs, module)) == "label"
    assert library_compat.is_equinox_jit(eqx.filter_jit(module))
