"""Time and memory of one call."""

import gc
import resource
import sys
import time


def seconds(function):
    gc.collect()
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def peak_megabytes():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e3)


def overhead(case, ours, peer, theirs, target):
    times = f"{ours * 1e3:.1f} ms", f"{peer}: {theirs * 1e3:.1f} ms"
    return [case, *times, f"{ours / theirs:.1f}x as long", f"at most {target}x"]


def race(case, ours, peer, theirs, target=None):
    goal = f"at least {target}x" if target else ""
    return [case, f"{ours:.2f} s", f"{peer}: {theirs:.2f} s", f"{theirs / ours:.1f}x faster", goal]


def footprint(case, build_and_count):
    """Call it once everything is imported."""
    before = peak_megabytes()
    taken = seconds(build_and_count)
    return [case, f"{taken:.1f} s, {peak_megabytes() - before:.0f} MB", "", "", "under 500 MB"]


def growth(case, small, large, target="about 10x at most"):
    return [case, f"{small:.2f} s", f"{large:.2f} s", f"{large / small:.1f}x as long", target]
