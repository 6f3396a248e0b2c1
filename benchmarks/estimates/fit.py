"""The least-squares fit of the factors, and the estimate of a run with them.

A factor's logarithm is a part that all devices share plus a part for each kind of chip. Both are
pulled towards a prior, so a factor that one chip's runs hardly exercise follows the other chips.
"""

import collections
import functools
import re

import numpy as np

from pytest_flops.devices.calibration import Calibration
from pytest_flops.meters.timing.kernels import terms_of
from pytest_flops.meters.timing.schedule import Schedule
from pytest_flops.meters.timing.terms import NORM, price_of
from pytest_flops.model.operation import Phase

_SHARED_SPREAD, _CHIP_SPREAD = 0.5, 0.2  # These are the priors' deviations, in the logarithm.
_NOISE = 0.05  # An error beyond this counts in proportion, and no longer by its square.
_EXERCISED = 0.1  # A chip measures a factor whose shares of its runs add up to this.
CHIPS = {"a100-40gb": "a100", "h200": "h100"}  # These devices differ only in their memory.


def _priors():
    """Return the factor that is assumed for each term before any measurement."""
    priors = {"kernel": 3, "rows": 1, "loops": 0.3, "transposition": 1, "strided.values": 6}
    priors |= {"host.eager": 20, "host.compiled": 12, "host.graph": 50, "host.sync": 10}
    priors |= {
        "link": 1.3,
        "link.latency": 1,
        "link.hop": 1,
        "link.ramp": 1,
        "overlap": 0.15,
        "host_link": 1.25,
    }
    priors |= {"network": 1.2, "network.hop": 1, "other.products": 2}
    for precision in ("half", "tf32", "float32", "float64", "float8", "float4", "int8", "other"):
        priors[f"product.{precision}"] = 1.25
    priors |= {"product.traffic": 1.15, "product.results": 1, "product.tail": 1}
    priors |= {"product.unaligned": 1.5, "product.unaligned.traffic": 0.5, "product.padding": 1}
    priors |= {"convolution.bias": 1.2, "convolution.unaligned": 0.7}
    priors |= {"attention.softmax": 1, "attention.mask": 4}
    priors |= {"attention.traffic": 1.2, "attention.tail": 1}
    for way, slower in (("forward", 1), ("backward", 1.2)):
        for kind in ("dense", "1x1", "grouped", "stem"):
            name = f"convolution.{kind}.{way}"
            priors |= {name: 1.25 * slower, f"{name}.traffic": 1.2 * slower**2}
            priors[f"{name}.transposition"] = 1
        for layout, factor in (("first", 2), ("last", 2), ("generic", 8)):
            name = f"depthwise.{layout}.{way}"
            priors |= {name: factor, f"{name}.traffic": 1.4 * slower**2}
        # A fused kernel redoes one product for the four of its backward pass.
        redone = slower * (1.25 if way == "backward" else 1)
        kernels = {"flash": 1.35, "cudnn": 1.3, "efficient": 1.8, "triton": 2, "float32": 1.5}
        for kernel, factor in (kernels | {"pallas": 2}).items():
            priors[f"attention.{kernel}.{way}"] = factor * redone
        priors[f"outdated.{way}"] = 2 * redone
    families = {"pointwise": 1, "optimizer": 2, "fused": 1, "fused.reduction": 1, "reduction": 2}
    families |= {"copy": 8, "look_up": 8, "scatter": 32, "other": 8}
    for family in ("layer_norm", "group_norm", "softmax", "max_pool", "average_pool", "resampling"):
        families[family] = 2 if "norm" in family or family == "softmax" else 6
        families[f"{family}.backward"] = 1.5 * families[family]
    for stage in ("inference", "training", "backward"):
        families |= {f"batch_norm.{stage}.{layout}": 2 for layout in ("first", "last")}
    for family, instructions in families.items():
        reads_twice = any(
            word in family for word in ("training", "norm.backward", "group", "other")
        )
        priors |= {family: 1.7 if reads_twice else 1.15, f"{family}.values": instructions}
    return priors


PRIORS = _priors()
_COLUMNS = {name: column for column, name in enumerate(PRIORS)}

# Most factors scale a time at a peak rate, so they cannot lie far below 1. Clocks above the stated
# one and the cache allow for a little.
_NOT_AT_PEAK = (
    "values|transposition|tail|unaligned|padding|softmax$|"
    "hop|latency|ramp|overlap|loops|rows|results"
)
_FLOORS = np.array([-np.inf if re.search(_NOT_AT_PEAK, name) else np.log(0.9) for name in PRIORS])

# Only whole models exercise these factors, where they would soak up every other error.
_TIGHT = np.array(
    [bool(re.match(r"attention.(tail|flash|.*backward)|copy|scatter", name)) for name in PRIORS]
)

# Image models determine these factors well on some chips, and the other chips are held to those.
_ALIKE = np.array([name.startswith(("fused", "layer_norm.backward")) for name in PRIORS])


def chip_of(device):
    return CHIPS.get(device.name, device.name)


@functools.cache
def _terms(operation, device, is_backward, is_compiled):
    return terms_of(operation, device, is_backward, is_compiled)


def run_terms(run, operation, is_backward, is_compiled):
    """Return an operation's terms at the run's batch. Fixed costs do not grow with the batch."""
    terms = _terms(operation, run.device, is_backward, is_compiled)
    if run.scale == 1 and not run.outdated:
        return terms
    return [
        term._replace(
            factor=run.outdated.get(term.factor, term.factor),
            seconds=term.seconds * (1 if term.bound == "launches" else run.scale),
        )
        for term in terms
    ]


def estimate(run, calibration):
    """Return the product's estimate of a run in seconds, and the part of it that is waiting."""

    @functools.cache
    def price(*call):
        return price_of(run_terms(run, *call), calibration)

    total = kernels = 0
    for calls, weight in run.parts:
        schedule = Schedule(price, calibration, run.is_xla).run(calls)
        total += weight * schedule.now
        kernels += weight * sum(each.total * n for (_, each), n in schedule.kernels.items())
    return total / 1e9, (total - kernels) / 1e9


class Problem:
    """The terms of all runs as arrays, on which a fit takes a second."""

    def __init__(self, runs):
        self.runs = runs
        self.chips = sorted({chip_of(run.device) for run in runs})
        self.waits = np.zeros(len(runs))  # The fit holds these constant.
        kernels, terms = [], []
        for index, run in enumerate(runs):
            counts, chip = collections.Counter(), self.chips.index(chip_of(run.device))
            is_alone = len(run.parts[0][0]) == 1
            for calls, weight in run.parts:
                for call in calls:
                    # A collective among kernels shows only in the waits.
                    if is_alone or not call.operation.collective:
                        key = call.operation, call.phase is Phase.BACKWARD, call.graph is not None
                        counts[key] += weight * call.repeats
            for key, repeats in counts.items():
                for term in run_terms(run, *key):
                    side = 2 if term.is_serial else int(term.bound == "traffic")
                    terms.append((len(kernels), side, chip, _COLUMNS[term.factor], term.seconds))
                kernels.append((index, repeats))
        self._run, self._repeats = np.array(kernels).T
        self._run = self._run.astype(int)
        *indices, self._seconds = np.array(terms).T
        self._kernel, self._side, self._chip, self._column = (x.astype(int) for x in indices)
        self._chip_of_run = np.array([self.chips.index(chip_of(run.device)) for run in runs])

    def _shares(self, logs):
        """Return each run's time, and its derivative in the logarithm by that of each factor."""
        times, n = self._seconds * np.exp(logs[self._chip, self._column]), len(self._run)
        sides = np.bincount(self._side * n + self._kernel, times, 3 * n).reshape(3, n)
        both = (sides[0] ** NORM + sides[1] ** NORM) ** (1 / NORM)
        totals = np.bincount(self._run, (both + sides[2]) * self._repeats, len(self.runs))
        totals += self.waits
        slopes = np.vstack([(sides[:2] / np.maximum(both, 1e-30)) ** (NORM - 1), np.ones(n)])
        amounts = times * slopes[self._side, self._kernel] * self._repeats[self._kernel]
        cells = self._run[self._kernel] * len(PRIORS) + self._column
        shares = np.bincount(cells, amounts, len(self.runs) * len(PRIORS))
        return totals, shares.reshape(len(self.runs), -1) / totals[:, None]

    def fit(self, is_used, host):
        """Return each chip's calibration, from the runs that `is_used` and the host's factors."""
        n, chips = len(PRIORS), len(self.chips)
        weights = np.array([run.weight * is_used(run) for run in self.runs])
        measured = np.array([run.seconds for run in self.runs])
        priors, offsets = np.log(list(PRIORS.values())), np.zeros((1 + chips, n))
        pull = np.repeat([_SHARED_SPREAD**-2] + [_CHIP_SPREAD**-2] * chips, n)
        pull *= np.tile(np.where(_TIGHT, 50, 1), 1 + chips)
        pull[n:] *= np.tile(np.where(_ALIKE, 50, 1), chips)
        for _ in range(15):
            totals, shares = self._shares(priors + offsets[0] + offsets[1:])
            errors = np.log(totals / measured)
            trust = weights / (_NOISE * np.maximum(abs(errors), _NOISE))
            hessian, gradient = np.diag(pull), pull * offsets.ravel()
            for chip in range(chips):
                rows = self._chip_of_run == chip
                where = np.r_[:n, (chip + 1) * n : (chip + 2) * n]
                weighted = shares[rows].T * trust[rows]
                hessian[np.ix_(where, where)] += np.tile(weighted @ shares[rows], (2, 2))
                gradient[where] += np.tile(weighted @ errors[rows], 2)
                below = np.minimum(priors + offsets[0] + offsets[1 + chip] - _FLOORS, 0)
                hessian[np.ix_(where, where)] += np.tile(np.diag((below < 0) / _NOISE**2), (2, 2))
                gradient[where] += np.tile(below / _NOISE**2, 2)
            offsets -= np.clip(np.linalg.solve(hessian, gradient), -0.3, 0.3).reshape(-1, n)

        def factors(logs):
            return {name: float(f"{x:.3g}") for name, x in zip(PRIORS, np.exp(logs), strict=True)}

        assumed, calibrations = factors(priors + offsets[0]), {}
        for index, chip in enumerate(self.chips):
            rows = (self._chip_of_run == index) & (weights > 0)
            exercised = shares[rows].sum(0) >= _EXERCISED
            own = factors(priors + offsets[0] + offsets[1 + index])
            own = {name: own[name] for name, is_so in zip(own, exercised, strict=True) if is_so}
            sources = sorted(
                {run.source for run, used in zip(self.runs, rows, strict=True) if used}
            )
            calibrations[chip] = Calibration(", ".join(sources), own | host, assumed)
        return calibrations
