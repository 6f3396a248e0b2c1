"""Fit the factors of `seconds` to public measurements, and print the scores of docs/estimates.md.

LOCATION holds a checkout of each repository that docs/estimates.md lists, under its own name. The
traces are cached in LOCATION/traces. Count them once, and again after a change to the counts:

    python -m benchmarks.estimates LOCATION --count all
    python -m benchmarks.estimates LOCATION --write
    python -m benchmarks.estimates LOCATION
"""

import argparse
import collections
import gc
import json
import statistics
from pathlib import Path

import numpy as np

from benchmarks.estimates import images, kernels, language, memory, tpus
from benchmarks.estimates.fit import CHIPS, PRIORS, Problem, chip_of, estimate
from benchmarks.estimates.runs import Cache, lot
from pytest_flops.meters.timing.products import flops_of, peak_of

FITTED = Path(__file__).parents[2] / "pytest_flops" / "devices" / "fitted.json"
READERS = {
    reader.__name__: reader
    for reader in (
        *(images.timm_inference, images.timm_training, images.timm_compiled),
        *(images.nvidia, images.lambda_labs, language.llm_foundry, language.llamas, tpus.maxtext),
        *(kernels.aiconfigurator, kernels.vidur, kernels.neusight, kernels.transformer_sizing),
    )
}
FOLDS = 4


def is_left_out(run, fold):
    """A quarter of the families is left out of each fit, and half of the language models."""
    if not run.table.startswith("language"):
        return lot(run.family) % FOLDS == fold
    # The sizes of a model take turns, so that each half has small and large ones.
    order = [*(f"mpt-{size}" for size in language.MPT), "llama2-7b", "llama3-8b"]
    order += [f"maxtext-{2**power}b" for power in range(4, 11)]
    return order.index(run.family) % 2 == fold % 2


def fitted(problem, is_used):
    """Fit the kernels, and then the host's time for a launch, which bounds small batches."""
    calibrations = problem.fit(lambda r: is_used(r) and r.table != images.SMALL_BATCHES, {})
    small = [run for run in problem.runs if run.table == images.SMALL_BATCHES]

    def with_host(calibration, microseconds):
        return calibration._replace(measured=calibration.measured | {"host.eager": microseconds})

    def error(microseconds):
        calibration = with_host(calibrations["a100"], microseconds)
        return sum(abs(np.log(estimate(run, calibration)[0] / run.seconds)) for run in small)

    best = min(range(5, 41), key=error) if small else PRIORS["host.eager"]
    return {chip: with_host(calibration, best) for chip, calibration in calibrations.items()}


def total(run, amount):
    calls = ((call, weight) for calls, weight in run.parts for call in calls)
    return run.scale * sum(weight * call.repeats * amount(call.operation) for call, weight in calls)


def runtime_estimator(run):
    """PyTorch's RuntimeEstimator takes the longer of MACs at 75% of the peak, and of bytes."""

    def seconds(operation):
        arithmetic = flops_of(operation) / 2 / (0.75 * peak_of(operation, run.device)[1])
        return max(arithmetic, operation.moved_bytes / run.device.bandwidth)

    return total(run, seconds)


def flops_alone(runs):
    """Multiply each run's FLOPs by the median seconds per FLOP of the others on its device."""
    flops = {run: total(run, lambda operation: sum(operation.work)) for run in runs}
    for run in runs:
        others = [
            r for r in runs if r.family != run.family and chip_of(r.device) == chip_of(run.device)
        ]
        yield flops[run] * statistics.median(r.seconds / flops[r] for r in others or [run])


def score(runs, estimates):
    errors = [abs(seconds / run.seconds - 1) for run, seconds in zip(runs, estimates, strict=True)]
    return ", ".join(f"{100 * error:.1f}" for error in np.quantile(errors, (0.5, 0.9)))


def print_scores(problem, worst):
    estimates = {}
    for fold in range(FOLDS):
        calibrations = fitted(problem, lambda run, fold=fold: not is_left_out(run, fold))
        for run in problem.runs:
            if is_left_out(run, fold) and run not in estimates:
                estimates[run] = estimate(run, calibrations[chip_of(run.device)])[0]
    tables = collections.defaultdict(list)
    for run in problem.runs:
        tables[run.table].append(run)
    print(
        "| measurements | runs | pytest-flops | RuntimeEstimator | FLOPs alone |\n"
        + "|---" * 5
        + "|"
    )
    for table, runs in tables.items():
        scores = [score(runs, map(estimates.get, runs)), "", ""]
        if len(runs[0].parts[0][0]) > 1:
            scores[1:] = score(runs, map(runtime_estimator, runs)), score(runs, flops_alone(runs))
        print(f"| {table} | {len(runs)} | {' | '.join(scores)} |")
        for run in sorted(runs, key=lambda run: -abs(np.log(estimates[run] / run.seconds)))[:worst]:
            print(
                f"    {run.name}: {estimates[run] / run.seconds:.2f} of {1e3 * run.seconds:.3g} ms"
            )


def write(calibrations):
    def shipped(factors):
        return {name: factors[name] for name in sorted(factors) if not name.startswith("outdated")}

    chips = {chip: chip for chip in calibrations} | CHIPS
    devices = {
        name: {"fitted_on": found.fitted_on, "measured": shipped(found.measured)}
        for name, chip in sorted(chips.items())
        if (found := calibrations.get(chip))
    }
    assumed = shipped(next(iter(calibrations.values())).assumed)
    FITTED.write_text(json.dumps({"assumed": assumed, "devices": devices}, indent=1) + "\n")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("location", type=Path, metavar="LOCATION")
    parser.add_argument(
        "--count", nargs="+", choices=["all", *READERS, "memory"], help="count traces"
    )
    parser.add_argument(
        "--write", action="store_true", help=f"write {FITTED.name}, and score nothing"
    )
    parser.add_argument("--worst", type=int, default=0, help="list the worst runs of each table")
    options = parser.parse_args()
    cache = Cache(options.location / "traces", may_count=bool(options.count))
    gc.freeze()  # Collections then skip the frameworks' own objects.
    if options.count:
        for name in [*READERS, "memory"] if "all" in options.count else options.count:
            collections.deque(
                (READERS | {"memory": memory.scores})[name](options.location, cache), 0
            )
        return
    gc.disable()  # The traces are millions of objects, and none of them is garbage.
    problem = Problem([run for read in READERS.values() for run in read(options.location, cache)])
    # The waits depend on the factors, so the two are worked out in turn.
    for _ in range(2):
        calibrations = fitted(problem, lambda run: True)
        for index, run in enumerate(problem.runs):
            if run.table.startswith(("language", "image")):  # timm's large batches hardly wait.
                problem.waits[index] = estimate(run, calibrations[chip_of(run.device)])[1]
    if options.write:
        write(fitted(problem, lambda run: True))
        return
    print_scores(problem, options.worst)
    print(*memory.scores(options.location, cache), sep="\n")


if __name__ == "__main__":
    main()
