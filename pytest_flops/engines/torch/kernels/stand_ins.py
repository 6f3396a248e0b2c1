"""Importable stand-ins for flash-attn 2 and 3, which cannot be installed without CUDA."""

from __future__ import annotations

import contextlib
import importlib.machinery
import importlib.util
import inspect
import pathlib
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from pytest_flops.common.errors import ArgumentError, did_you_mean
from pytest_flops.engines.shared.patching import Patches
from pytest_flops.engines.torch.kernels import flash_interface

# Callers pass arguments by position and inspect the signatures, so these follow the library's.
_PACKED = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
_MASK = "softmax_scale causal window_size"
_CACHED = "rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad"
_OPTIONS_2 = f"dropout_p {_MASK} softcap alibi_slopes deterministic return_attn_probs"
_SCALES = "q_descale k_descale v_descale"
_OPTIONS_3 = (
    f"softmax_scale causal qv {_SCALES} window_size attention_chunk softcap num_splits pack_gqa "
    "deterministic sm_margin return_attn_probs"
)
_FUNCTIONS = {
    2: {
        "func": f"q k v {_OPTIONS_2}",
        "kvpacked_func": f"q kv {_OPTIONS_2}",
        "qkvpacked_func": f"qkv {_OPTIONS_2}",
        "varlen_func": f"q k v {_PACKED} {_OPTIONS_2} block_table",
        "varlen_kvpacked_func": f"q kv {_PACKED} {_OPTIONS_2}",
        "varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {_OPTIONS_2}",
        "with_kvcache": f"q k_cache v_cache k v {_CACHED} block_table {_MASK} softcap "
        "rotary_interleaved alibi_slopes num_splits return_softmax_lse",
    },
    3: {
        "func": f"q k v {_OPTIONS_3}",
        "qkvpacked_func": f"qkv softmax_scale causal {_SCALES} window_size attention_chunk softcap "
        "deterministic num_heads_q sm_margin return_attn_probs",
        "varlen_func": f"q k v {_PACKED} seqused_q seqused_k {_OPTIONS_3}",
        "with_kvcache": f"q k_cache v_cache k v qv {_CACHED} page_table cu_seqlens_q "
        f"cu_seqlens_k_new max_seqlen_q rotary_seqlens {_SCALES} {_MASK} attention_chunk softcap "
        "rotary_interleaved scheduler_metadata num_splits pack_gqa sm_margin return_softmax_lse",
    },
}
FUNCTION_NAMES = [f"flash_attn_{suffix}" for suffix in _FUNCTIONS[2]]
# Each package has a distribution's name and a version, which libraries such as transformers check.
_PACKAGES = {
    "flash_attn": ("flash_attn", "2.8.3"),
    "flash_attn_interface": ("flash_attn_3", "3.0.0"),
}


@contextlib.contextmanager
def stand_ins(names: Iterable[str]) -> Iterator[None]:
    """Makes the named packages importable in the block. One that is already imported stays."""
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if name not in _PACKAGES:
            raise ArgumentError(
                f"There is no stand-in for {name!r}.{did_you_mean(str(name), _PACKAGES)} "
                f"stand_ins takes {' and '.join(map(repr, _PACKAGES))}."
            )
    with Patches() as patches:
        for name in names:
            if name not in sys.modules:
                _add_package(patches, name)
        yield


def _add_package(patches: Patches, name: str) -> None:
    distribution, version = _PACKAGES[name]
    major = int(version[0])
    functions = {
        f"flash_attn_{suffix}": _function(major, f"flash_attn_{suffix}", parameters.split())
        for suffix, parameters in _FUNCTIONS[major].items()
    }
    package = _add_module(patches, name, {**functions, "__version__": version})
    if major == 2:
        package.flash_attn_interface = _add_module(
            patches, f"{name}.flash_attn_interface", functions
        )
        padding = {f.__name__: f for f in (index_first_axis, pad_input, unpad_input)}
        package.bert_padding = _add_module(patches, f"{name}.bert_padding", padding)
    folder = patches.enter_context(tempfile.TemporaryDirectory())
    metadata = pathlib.Path(folder, f"{distribution}-{version}.dist-info")
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {distribution}\nVersion: {version}\n")
    (metadata / "top_level.txt").write_text(name)
    sys.path.append(folder)
    patches.callback(sys.path.remove, folder)


def _add_module(patches: Patches, name: str, attributes: dict[str, Any]) -> Any:
    spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module).update(attributes)
    patches.callback(sys.modules.pop, name, None)
    return module


def _function(version: int, name: str, parameters: list[str]) -> Callable[..., object]:
    def stand_in(*args: object, **kwargs: object) -> object:
        for keyword in kwargs:
            if keyword not in parameters:
                raise TypeError(f"{name}() got an unexpected keyword argument {keyword!r}")
        return flash_interface.attend(version, dict(zip(parameters, args, strict=False), **kwargs))

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature(
        [inspect.Parameter(one, kind, default=None) for one in parameters]
    )
    vars(stand_in).update(__signature__=signature)
    stand_in.__name__ = name
    return stand_in


def index_first_axis(tokens: Tensor, indices: Tensor) -> Tensor:
    return tokens.index_select(0, indices)


def unpad_input(hidden_states: Tensor, attention_mask: Tensor) -> tuple[object, ...]:
    """Returns the unmasked tokens, their positions and offsets, the top length and all lengths."""
    lengths = attention_mask.sum(-1, dtype=torch.int32)
    positions = attention_mask.flatten().nonzero().flatten()
    offsets = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    tokens = index_first_axis(hidden_states.flatten(0, 1), positions)
    return tokens, positions, offsets, lengths.max().item(), lengths


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return torch.unflatten(padded.index_put_((indices,), hidden_states), 0, (batch, seqlen))
