"""Bytes of a model that really runs, by watching its storages. Shares no code with the engine."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def tensors(value):
    return [item for item in tree_leaves(value) if isinstance(item, torch.Tensor)]


def storages(value):
    return {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors(value)}


class LiveStorages(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.alive, self.peak = {}, 0

    def see(self, value):
        for storage in (tensor.untyped_storage() for tensor in tensors(value)):
            if id(storage) not in self.alive:
                self.alive[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.alive.pop, id(storage))
        self.peak = max(self.peak, sum(self.alive.values()))

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.see(result)
        return result


def measured_bytes(model, *args, **kwargs):
    """weight_bytes, activation_bytes and peak_bytes of one forward and backward pass."""
    weights = [*model.parameters(), *model.buffers()]
    saved = []

    def pack(tensor):
        held = tensor.detach()
        saved.append(weakref.ref(held))
        return held

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        output = model(*args, **kwargs)
    kept, stored = storages([reference() for reference in saved]), storages(weights)
    del output

    with LiveStorages() as live:
        live.see([weights, args, kwargs])
        output = model(*args, **kwargs)
        items = (
            output.values() if hasattr(output, "values") and not torch.is_tensor(output) else output
        )
        items = (
            [items]
            if torch.is_tensor(items)
            else [i for i in items if type(i) in (torch.Tensor, tuple)]
        )
        roots = list({id(t): t for t in tensors(items) if t.requires_grad}.values())
        torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
    model.zero_grad()
    return (
        sum(weight.nbytes for weight in weights),
        sum(size for address, size in kept.items() if address not in stored),
        live.peak,
    )


def assert_bytes_agree(report, model, *args, **kwargs):
    weights, activations, peak = measured_bytes(model, *args, **kwargs)
    assert report.weight_bytes == weights
    assert abs(report.activation_bytes / activations - 1) <= 0.05
    assert abs(report.peak_bytes / peak - 1) <= 0.05
