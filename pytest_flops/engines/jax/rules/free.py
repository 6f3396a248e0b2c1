"""Primitives that do no floating-point arithmetic."""

from __future__ import annotations

from typing import Any

from pytest_flops.engines.jax.rules.registry import rule
from pytest_flops.model.operation import FREE, Work

_COPIES_AND_CASTS = """
    copy convert_element_type bitcast_convert_type reduce_precision real imag complex conj
    stop_gradient name optimization_barrier to_edtype from_edtype tie stage raw_bits
"""
_REARRANGEMENTS = """
    reshape squeeze transpose rev broadcast_in_dim broadcast_to concatenate stack unstack split
    tile pad slice dynamic_slice dynamic_update_slice lu_pivots_to_permutation
"""
_GATHERS_AND_SELECTIONS = "gather scatter select_n"
_CONSTANTS = "iota iota_2x32_shape empty empty2 zeros_like"
_RANDOM_BITS = """
    random_seed random_split random_fold_in random_bits random_wrap random_unwrap random_clone
    random_gamma random_poisson rng_bit_generator rng_uniform threefry2x32 threefry4x32 philox2x32
    philox4x32
"""
_TESTS_AND_BITS = """
    eq ne lt le gt ge eq_to lt_to le_to is_finite and or xor not shift_left shift_right_logical
    shift_right_arithmetic population_count clz mulhi reduce_and reduce_or reduce_xor
"""
_PLACEMENT_AND_TRANSFERS = """
    device_put sharding_constraint layout_constraint with_memory_space_constraint reshard relayout
    pvary preduced reduced_vary_cast reduced_vary_cast_p vary_unreduced_cast vary_unreduced_cast_p
    axis_index all_gather all_gather_invariant all_gather_reduced all_to_all ragged_all_to_all
    ppermute pbroadcast psend precv
"""
_REFERENCES = """
    new_ref empty_ref free_ref freeze get swap masked_load masked_swap accum_grad_in_ref
    program_id num_programs multiple_of
"""
_SPARSE_LAYOUTS = """
    bcoo_todense bcoo_fromdense bcoo_extract bcoo_transpose bcoo_sort_indices bcsr_todense
    bcsr_fromdense bcsr_extract
"""
_BOOKKEEPING = """
    create_token after_all platform_index debug_print check dce_sink inspect_sharding
    xla_metadata_value
"""
_EQUINOX = """
    unvmap_all unvmap_any unvmap_max select_if_vmap nonbatchable nontraceable maybe_set
    nondifferentiable_backward announce_jaxpr
"""


@rule(
    _COPIES_AND_CASTS
    + _REARRANGEMENTS
    + _GATHERS_AND_SELECTIONS
    + _RANDOM_BITS
    + _CONSTANTS
    + _TESTS_AND_BITS
    + _PLACEMENT_AND_TRANSFERS
    + _REFERENCES
    + _SPARSE_LAYOUTS
    + _BOOKKEEPING
    + _EQUINOX
)
def _free(eqn: Any) -> Work:
    return FREE
