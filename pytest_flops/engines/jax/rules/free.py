"""Primitives that do no floating-point arithmetic."""

from __future__ import annotations

from jax.extend.core import JaxprEqn

from pytest_flops.engines.jax.rules.registry import rule
from pytest_flops.model.operation import FREE, Work

_COPIES_AND_CASTS = """
    copy convert_element_type bitcast_convert_type reduce_precision real imag complex conj
    stop_gradient name optimization_barrier to_edtype from_edtype tie stage raw_bits bias_fwd
    bitcast stochastic_round pack unpack pack_elementwise unpack_elementwise layout_cast
"""
_REARRANGEMENTS = """
    reshape squeeze transpose rev broadcast_in_dim broadcast_to concatenate stack unstack split tile
    pad slice dynamic_slice dynamic_update_slice lu_pivots_to_permutation repeat roll einshape_lo
    dynamic_update_slice_async_start dynamic_update_slice_async_done
"""
_GATHERS_AND_SELECTIONS = "gather scatter select_n"
_CONSTANTS = "iota iota_2x32_shape empty empty2 zeros_like"
_RANDOM_BITS = """
    random_seed random_split random_fold_in random_bits random_wrap random_unwrap random_clone
    random_gamma random_poisson rng_bit_generator rng_uniform threefry2x32 threefry4x32 philox2x32
    philox4x32 prng_seed prng_random_bits prng_split prng_join
"""
_TESTS_AND_BITS = """
    eq ne lt le gt ge eq_to lt_to le_to is_finite and or xor not shift_left shift_right_logical
    shift_right_arithmetic population_count clz mulhi reduce_and reduce_or reduce_xor unique
    scan_count all_reduce_population_count all_reduce_ffs
"""
_PLACEMENT_AND_TRANSFERS = """
    device_put sharding_constraint layout_constraint with_memory_space_constraint reshard relayout
    pvary preduced reduced_vary_cast reduced_vary_cast_p vary_unreduced_cast vary_unreduced_cast_p
    axis_index all_gather all_gather_invariant all_gather_reduced all_to_all ragged_all_to_all
    ppermute pbroadcast psend precv pgather pxor pbroadcast_dynamic all_gather_start
    all_gather_reduced_start all_to_all_start pbroadcast_start ppermute_start all_gather_done
    psum_done reduce_scatter_done all_to_all_done pbroadcast_done ppermute_done compute_on_done
    shard_alike full_to_shard shard_to_full host_local_array_to_global_array
    global_array_to_host_local_array
"""
_REFERENCES = """
    new_ref empty_ref free_ref freeze get swap masked_load masked_swap accum_grad_in_ref program_id
    num_programs multiple_of max_contiguous create_linear pin unpin new_box box_get box_set new_log
    log_extend log_read get_global has_memory_space remove_memory_space
"""
_SPARSE_LAYOUTS = """
    bcoo_todense bcoo_fromdense bcoo_extract bcoo_transpose bcoo_sort_indices bcsr_todense
    bcsr_fromdense bcsr_extract todense coo_todense coo_fromdense csr_todense csr_fromdense
    sparse_pack_nm
"""
_BOOKKEEPING = """
    create_token after_all platform_index debug_print check dce_sink inspect_sharding
    xla_metadata_value dce_sential unreachable shape_assertion dim_as_value dimension_size consume
    assert_consumed_value assume_for_verification pretend_for_verification trace_value print_layout
"""
_KERNEL_COPIES = """
    dma_start dma_wait load store copy_gmem_to_smem copy_smem_to_gmem async_prefetch async_load
    async_store_smem async_store_tmem async_copy_smem_to_tmem async_copy_scales_to_tmem
    async_copy_sparse_metadata_to_tmem multimem_store wgmma_accumulator_deref
    wgmma_accumulator_deref_p wgmma_accumulator_store wgmma_accumulator_store_p matmul_push_rhs
    matmul_pop matmul_pop_fifo
"""
_KERNEL_SYNCHRONISATION = """
    semaphore_read semaphore_signal semaphore_signal_parallel semaphore_signal_multicast
    semaphore_wait get_barrier_semaphore barrier barrier_arrive barrier_wait barrier_test
    barrier_arrive_and_wait debug_barrier_p wait_gmem_to_smem wait_smem_to_gmem wait_load_tmem
    wgmma_wait commit_group commit_smem commit_tmem tcgen05_commit_arrive griddepcontrol_wait
    griddepcontrol_launch_dependents try_cluster_cancel query_cluster_cancel add_dependency delay
    atomic_cas sc_fetch_and_add set_max_registers set_max_registers_p request_p_state
    debug_barrier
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
    + _KERNEL_COPIES
    + _KERNEL_SYNCHRONISATION
    + _EQUINOX
)
def _free(eqn: JaxprEqn) -> Work:
    return FREE
