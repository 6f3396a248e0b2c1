"""What is known of an operator before any call of it."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch

from pytest_flops.common import nest
from pytest_flops.engines.torch import compat
from pytest_flops.engines.torch.rules import elementwise, foreign, free
from pytest_flops.engines.torch.rules.registry import RULES, Call, Knowledge, Rule, is_inexact
from pytest_flops.model.tree import Uncounted

_PYTORCHS_OWN = frozenset(
    "aten prim prims quantized _quantized onednn mkl mkldnn sparse profiler c10d torch_nn "  # noqa: SIM905
    "_c10d_functional _c10d_functional_autograd _dtensor".split()
)
_REDUCTION = getattr(torch.Tag, "reduction", None)  # Older versions lack this tag.
# These operators have no kernel for the CPU, so they are counted from shapes however small their
# operands are.
_FOR_ACCELERATORS = """
    torch_attn::_varlen_attn torch_attn::_varlen_attn_out torch_attn::_varlen_attn_backward
    _flash_attention_forward _flash_attention_backward _efficient_attention_forward
    _efficient_attention_backward _cudnn_attention_forward _cudnn_attention_backward
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward
    _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_cudnn_attention _scaled_dot_product_cudnn_attention_backward
    _thnn_fused_lstm_cell _thnn_fused_lstm_cell_backward_impl _thnn_fused_gru_cell
    _thnn_fused_gru_cell_backward _weight_int4pack_mm _cslt_sparse_mm _sparse_semi_structured_mm
    _sparse_semi_structured_addmm _sparse_semi_structured_linear _scaled_grouped_mm
"""
# Batch norm updates these arguments without saying so in its schema.
_UNDECLARED_WRITES = ("running_mean", "running_var")


class NoKnowledge:
    """Stands in for a count's knowledge while a signature is planned, and notes any question."""

    was_asked = False

    @property
    def padded_length(self) -> int:
        self.was_asked = True
        return 0

    @property
    def counts_masks(self) -> bool:
        self.was_asked = True
        return False

    def live_pairs(
        self, heads: int, queries: int, keys: int, mask: torch.Tensor | None, is_causal: bool
    ) -> int:
        self.was_asked = True
        return heads * queries * keys

    def integers(self, tensor: torch.Tensor) -> list[int] | None:
        self.was_asked = True
        return None


@dataclass(frozen=True, slots=True)
class Operator:
    """One overload, with what its schema, its tags and the rules say of it."""

    func: Any
    name: str  # This lacks `aten::`, the overload's name and an in-place underscore.
    qualified_name: str
    parameters: tuple[tuple[str, Any], ...]
    written: tuple[str, ...]
    rule: Rule | None
    is_builtin: bool
    is_composite: bool
    is_view: bool
    is_pointwise: bool
    reads_values: bool
    needs_accelerator: bool

    def gap(self, call: Call, module: str) -> Uncounted | None:
        """Return the entry of `uncounted` for a call of an operator without a rule, if
        it gets one.
        """
        is_hidden = not self.is_builtin or foreign.may_be_a_product(call)
        if not self.is_builtin:
            reason = "a custom operator hides its work"
        elif is_hidden:
            reason = "pytest-flops has no rule for this PyTorch operator, which may be a product"
        elif any(map(is_inexact, nest.leaves((call.args, call.result), torch.Tensor))):
            reason = "pytest-flops has no rule for this PyTorch operator"
        else:
            return None
        name = self.qualified_name
        return Uncounted(name, module, reason, is_hidden, repr(name))

    def call(self, args: Any, kwargs: dict[str, Any], result: Any, known: Knowledge) -> Call:
        return Call(self.parameters, args, kwargs, result, known)

    def written_tensors(self, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
        call = self.call(args, kwargs, None, NoKnowledge())
        names = [
            name
            for name in self.written
            if name not in _UNDECLARED_WRITES or call["training"] is not False
        ]
        return list(nest.leaves([call[name] for name in names], torch.Tensor))


@functools.cache
def operator_of(func: Any) -> Operator:
    schema = compat.schema_of(func)
    name = schema.name.removeprefix("aten::")
    if not name.endswith("__") and (func.namespace == "aten" or name[:-1] in RULES):
        name = name.removesuffix("_")
    is_view = func.is_view or torch.Tag.inplace_view in func.tags
    is_forward_norm = "batch_norm" in name and "backward" not in name
    return Operator(
        func=func,
        name=name,
        qualified_name=schema.name,
        parameters=tuple((item.name, item.default_value) for item in schema.arguments),
        written=tuple(
            item.name
            for item in schema.arguments
            if (item.alias_info and item.alias_info.is_write)
            or (is_forward_norm and item.name in _UNDECLARED_WRITES)
        ),
        rule=RULES.get(name) or _rule_by_kind(func, name, is_view),
        is_builtin=func.namespace in _PYTORCHS_OWN,
        is_composite=compat.has_kernel(func, "CompositeImplicitAutograd")
        and not compat.has_kernel(func, "CPU"),
        is_view=is_view,
        is_pointwise=func.namespace == "aten" and torch.Tag.pointwise in func.tags,
        reads_values=bool(
            {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        ),
        needs_accelerator=name in _FOR_ACCELERATORS.split(),
    )


def _rule_by_kind(func: Any, name: str, is_view: bool) -> Rule | None:
    if func.namespace == "prim":  # These only ask for sizes, strides and devices.
        return free.free
    if func.namespace not in ("aten", "prims"):
        return foreign.registered_formula(func)
    if is_view or torch.Tag.view_copy in func.tags or name.startswith("sym_"):
        return free.free
    if name.startswith("_foreach_"):
        return functools.partial(elementwise.for_each, name.removeprefix("_foreach_"))
    # In-place and out= overloads often lack the tags of their functional siblings. So do
    # primitives, which forward-mode gradients reach.
    packet = getattr(torch.ops.aten, name.removeprefix("prims::"), func.overloadpacket)
    siblings = {tag for overload in packet.overloads() for tag in getattr(packet, overload).tags}
    for tags in (func.tags, siblings):
        if _REDUCTION in tags:
            return elementwise.reduction
        if torch.Tag.pointwise in tags:
            return elementwise.pointwise
    return None
