"""Operators that do no floating-point arithmetic. Views are free by their schema."""

from __future__ import annotations

from pytest_flops.engines.torch.rules.registry import Call, rule
from pytest_flops.model.operation import FREE, Work

_COPIES_AND_CASTS = """
    clone copy _to_copy _copy_from _copy_from_and_resize _lazy_clone _reshape_copy _unsafe_view
    _pin_memory lift lift_fresh_copy positive complex conj_physical _conj_physical to_mkldnn
    _mkldnn_reshape _mkldnn_transpose narrow_copy split_copy split_with_sizes_copy unbind_copy
    unsafe_split unsafe_split_with_sizes resize resize_as _resize_output set
    _foreach_copy _foreach_clone _foreach_zero
    quantize_per_tensor quantize_per_channel quantize_per_tensor_dynamic dequantize int_repr
    _make_per_tensor_quantized_tensor _make_per_channel_quantized_tensor
    _convert_weight_to_int4pack _convert_weight_to_int4pack_for_cpu _dyn_quant_pack_4bit_weight
    quantized::linear_prepack quantized::linear_prepack_fp16 quantized::linear_unpack
    quantized::linear_unpack_fp16 quantized::conv2d_unpack quantized::dropout
    quantized::conv1d_prepack quantized::conv2d_prepack quantized::conv3d_prepack
    quantized::embedding_bag_prepack onednn::qlinear_prepack onednn::qconv_prepack
    onednn::linear_prepack_fp16 mkldnn_reorder_conv2d_weight mkldnn_reorder_conv3d_weight
"""
_REARRANGEMENTS = """
    cat stack _stack _chunk_cat block_diag repeat repeat_interleave flip roll rot90 tril triu
    diag_embed pixel_shuffle pixel_unshuffle channel_shuffle im2col constant_pad_nd
    reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d select_backward slice_backward diagonal_backward as_strided_scatter
    select_scatter slice_scatter diagonal_scatter lu_unpack _pack_padded_sequence
    max_unpool2d max_unpool3d quantized::cat quantized::cat_relu native_channel_shuffle
"""
_GATHERS_AND_SELECTIONS = """
    index _unsafe_index _unsafe_masked_index index_select gather take embedding index_copy
    index_fill where masked_fill masked_scatter masked_scatter_backward masked_select
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d quantized::embedding_byte
    quantized::embedding_4bit
"""
_CONSTANTS = """
    empty empty_like empty_strided empty_permuted empty_quantized _empty_affine_quantized
    new_empty new_empty_strided zeros zeros_like new_zeros _efficientzerotensor zero ones
    ones_like new_ones full full_like new_full fill scalar_tensor eye arange range linspace
    logspace tril_indices triu_indices fft_fftfreq fft_rfftfreq hann_window hamming_window
    bartlett_window blackman_window kaiser_window _new_zeros_with_same_feature_meta
"""
_RANDOM_BITS = """
    rand rand_like randn randn_like randint randint_like randperm random uniform normal
    normal_functional bernoulli exponential cauchy geometric log_normal poisson binomial
    multinomial _standard_gamma _sample_dirichlet _philox_normal _philox_uniform
    _philox_randint _philox_key_split _philox_key_fold_in _fill_mem_eff_dropout_mask
    _cudnn_init_dropout_state
"""
_TESTS_AND_SEARCHES = """
    all any _is_all_true _is_any_true equal allclose count_nonzero nonzero nonzero_static isin
    searchsorted bucketize _unique _unique2 unique_dim unique_consecutive unique_dim_consecutive
    histc _histogramdd_bin_edges hash_tensor
"""
_SPARSE_AND_NESTED_LAYOUTS = """
    _to_dense _to_sparse _to_sparse_csr _to_sparse_csc _to_sparse_bsr _to_sparse_bsc _coalesce
    _coalesced sparse_mask _sparse_mask_projection sparse_coo_tensor sparse_compressed_tensor
    _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors copy_sparse_to_sparse
    sparse_resize sparse_resize_and_clear resize_as_sparse to_padded_tensor _nested_from_padded
    _nested_tensor_from_mask _nested_tensor_from_mask_left_aligned _nested_tensor_from_tensor_list
    _jagged_to_padded_dense_forward _padded_dense_to_jagged_forward _nested_get_jagged_dummy
    _nested_from_padded_tensor _nested_from_padded_and_nested_example _nested_select_backward
    _nested_sum_backward _nested_get_offsets _nested_get_lengths _nested_get_ragged_idx
    _nested_get_min_seqlen _nested_get_max_seqlen _nested_compute_contiguous_strides_offsets
    _convert_indices_from_coo_to_csr _convert_indices_from_csr_to_coo _spdiags
    _sparse_compressed_tensor_with_dims _validate_compressed_sparse_indices _cslt_compress
    _to_sparse_semi_structured _sparse_semi_structured_tile _sparse_semi_structured_apply
    _sparse_semi_structured_apply_dense
"""
_BOOKKEEPING = """
    _local_scalar_dense _assert_async _assert_scalar _assert_tensor_metadata _linalg_check_errors
    _fused_sdp_choice _has_same_storage_numel is_same_size is_set_to is_pinned is_coalesced _nnz
    sparse_dim dense_dim _nested_tensor_size _nested_tensor_strides _nested_tensor_storage_offsets
    q_scale q_zero_point qscheme q_per_channel_scales q_per_channel_zero_points q_per_channel_axis
    record_stream _print _use_cudnn_ctc_loss _cudnn_rnn_flatten_weight _amp_update_scale
    profiler::_record_function_enter profiler::_record_function_enter_new
    profiler::_record_function_exit _use_miopen_ctc_loss _cslt_sparse_mm_search _dimI _dimV
"""


@rule(
    _COPIES_AND_CASTS
    + _REARRANGEMENTS
    + _GATHERS_AND_SELECTIONS
    + _CONSTANTS
    + _RANDOM_BITS
    + _TESTS_AND_SEARCHES
    + _SPARSE_AND_NESTED_LAYOUTS
    + _BOOKKEEPING
)
def free(call: Call) -> Work:
    return FREE
