"""Each primitive that the installed JAX defines, Pallas included, is accounted for."""

import gc
import re
from pathlib import Path

import jax
from jax.extend.core import Primitive

from pytest_flops.engines.jax.rules import calls, control_flow, gaps, registry
from pytest_flops.engines.jax.rules.compat import is_library_primitive

# In the source, since many modules cannot be imported without an accelerator's libraries.
DEFINITION = re.compile(r"""\bPrimitive\(\s*["']([\w.-]+)["']""")
HANDLED_APART = {"while", "debug_callback"}


def test_each_has_a_rule_or_is_followed_or_is_hidden_work():
    sources = (file.read_text("utf-8") for file in Path(jax.__file__).parent.rglob("*.py"))
    names = {name for source in sources for name in DEFINITION.findall(source)}
    loaded = (item for item in gc.get_objects() if issubclass(type(item), Primitive))
    names |= {primitive.name for primitive in loaded if is_library_primitive(primitive)}
    known = {*registry.RULES, *calls.CALLS, *control_flow.FOLLOWED, *HANDLED_APART}
    assert {"dot_general", "pallas_call", "wgmma"} <= names
    assert sorted(name for name in names - known if not gaps.is_opaque(name)) == []
