"""The scores of `reserved_bytes` and `fits` against published figures."""

from benchmarks.estimates import images, language
from pytest_flops import Device
from pytest_flops.meters.allocator import add_reserved_bytes
from pytest_flops.model.peak import MemoryKind
from pytest_flops.model.trace import Trace
from pytest_flops.model.tree import Tree

# When a batch does not fit, timm's benchmark tries the next of these.
_BATCHES = (512, 384, 256, 192, 128, 96, 64, 48, 32, 24, 16, 12, 8, 6, 4, 3, 2, 1)


def _replayed(step, device, kept=0):
    tree = Tree(step.framework, device=device)
    tree.root.whole["peak_bytes"] = step.peak_bytes
    trace = Trace(tree, step.events, list(step.given))
    trace.existing(kept, MemoryKind.GRADIENTS)
    add_reserved_bytes(trace, device)
    return tree


def batches(location, cache):
    """Yield each model whose batch was reduced, with the steps at that batch and at the next."""
    rows = images.rows_of(location, images.TRAINING)
    for name in images.sample(rows, 3):
        size, batch = int(rows[name]["img_size"]), int(rows[name]["batch_size"])
        if batch < _BATCHES[0]:
            steps = [
                cache.step(images.image_model, name, size, tried, "train", "nchw", False)
                for tried in (batch, _BATCHES[_BATCHES.index(batch) - 1])
            ]
            if all(steps) and images.has_same_size(steps[0], rows[name]):
                yield name, steps


def scores(location, cache):
    for arguments, _, published in language.titan_rows(location):
        if step := cache.step(language.llama, *arguments):
            reserved = _replayed(step, language.TITAN_H100).root.whole["reserved_bytes"] / 2**30
            yield (
                f"{arguments}: {reserved:.1f} GiB reserved, {reserved / published - 1:+.1%} from "
                f"torchtitan's {published}; the peak is {step.peak_bytes / 2**30:.1f}"
            )
    # In PyTorch 1.12, which made the table, `zero_grad` kept the gradients between steps.
    verdicts = {
        name: [_replayed(step, Device("rtx3090"), 4 * step.params).fits for step in steps]
        for name, steps in batches(location, cache)
    }
    too_small = [name for name, (fits, _) in verdicts.items() if not fits]
    too_large = [name for name, (_, next_fits) in verdicts.items() if next_fits]
    right = sum(verdict == [True, False] for verdict in verdicts.values())
    yield f"The largest batch is right for {right} of {len(verdicts)} of timm's models."
    yield f"It is too small for {too_small}, and too large for {too_large}."
