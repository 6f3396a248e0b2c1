"""Prints the results of docs/benchmarks.md. Each case runs in a process of its own."""

import argparse
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import textwrap
import time
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
RESULTS = "## Results"
LIBRARIES = "torch", "transformers", "fvcore", "jax", "flax", "pytest"
# title: (column headings, cases as module.function)
TABLES = {
    "Accuracy of FLOPs": (
        ("case", "pass", "closed form", "pytest-flops", "FlopCounterMode", "fvcore", "tabulate"),
        ["accuracy.pytorch", "accuracy.flax"],
    ),
    "Accuracy of bytes": (
        ("case", "quantity", "closed form", "pytest-flops", "MemTracker"),
        ["accuracy_memory.memory"],
    ),
    "Speed and memory": (
        ("case", "pytest-flops", "beside", "ratio", "target"),
        [
            "speed_torch.gpt2",
            "speed_torch.llama_7b",
            "speed_torch.three_layers",
            "speed_torch.python_loop",
            "speed_torch.llama_405b",
            "speed_torch.llama_70b_sharded",
            "compiled.llama_8b",
            "speed_jax.linen_12",
            "speed_jax.nnx_12",
            "speed_jax.long_scan",
            "speed_jax.linen_70b",
            "speed_jax.nnx_70b",
            "speed_jax.repeated_counts",
            "speed_gate.unused_plugin",
        ],
    ),
    "Growth": (
        ("case", "at 1 times the size", "at 10 times", "ratio", "target"),
        [
            "growth.layers",
            "growth.custom_operators",
            "growth.shared_modules",
            "growth.held_data",
            "growth.masks",
            "speed_jax.layers",
            "speed_gate.many_measurements",
        ],
    ),
    "Compiled models beside PyTorch's compiler": (
        ("case", "quantity", "PyTorch's compiler", "compiled count", "eager count"),
        ["compiled.accuracy"],
    ),
    "JAX's peak beside XLA's": (
        ("float32 step", "pytest-flops", "XLA for a CPU", "without its CPU habits"),
        ["accuracy_xla.peaks"],
    ),
}


def rows_of(case):
    """The case's rows, or None if it failed. Its traceback goes to the terminal."""
    module, function = case.split(".")
    code = f"import json, benchmarks.{module} as m; print(json.dumps(m.{function}()))"
    command = [sys.executable, "-W", "ignore", "-c", code]
    done = subprocess.run(command, check=False, stdout=subprocess.PIPE, text=True)
    return None if done.returncode else json.loads(done.stdout.splitlines()[-1])


def results(wanted, failed):
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in LIBRARIES)
    machine = f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}"
    yield f"{RESULTS}\n"
    yield textwrap.fill(f"These figures are from one run on {machine}, {versions}.", 100)
    for title, (headings, cases) in TABLES.items():
        chosen = [case for case in cases if not wanted or wanted & {case, *case.split(".")}]
        if chosen:
            yield f"\n### {title}\n\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}"
        for case in chosen:
            rows = rows_of(case)
            if rows is None:
                failed.append(case)
                rows = [[case, "failed", *[""] * (len(headings) - 2)]]
            yield from (f"| {' | '.join(row)} |" for row in rows)


def main():
    cases = [case for _, cases in TABLES.values() for case in cases]
    names = {name for case in cases for name in (case, *case.split("."))}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", help="modules or cases to run (default: all)")
    parser.add_argument("--write", action="store_true", help="replace the page's results")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - names:
        parser.error(f"there is no case {min(unknown)}. The cases are: {', '.join(cases)}")
    if arguments.write and arguments.cases:
        parser.error("--write replaces all of the results, so it needs a run of all cases")

    start, lines, failed = time.perf_counter(), [], []
    for line in results(set(arguments.cases), failed):
        print(line, flush=True)
        lines.append(line + "\n")
    print(f"\nThe run took {time.perf_counter() - start:.0f} s.", file=sys.stderr)
    if arguments.write:
        PAGE.write_text(PAGE.read_text().partition(f"\n{RESULTS}\n")[0] + "\n" + "".join(lines))
    if failed:
        sys.exit(f"These cases failed: {', '.join(failed)}")


main()
