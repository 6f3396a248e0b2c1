"""The reference for a compiled model's activations, which is a real run with the partitioner."""

import torch


def really_saved(model, *args, **kwargs):
    """Return the bytes that the run saves, other than the model's weights and buffers."""
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        torch.compile(model, backend="aot_eager_decomp_partition")(*args, **kwargs)
    for weight in (*model.parameters(), *model.buffers()):
        saved.pop(weight.untyped_storage().data_ptr(), None)
    return sum(tensor.untyped_storage().nbytes() for tensor in saved.values())
