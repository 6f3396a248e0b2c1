"""Prints the tables of docs/benchmarks.md. Each case runs in a process of its own."""

import importlib.metadata
import json
import os
import platform
import subprocess
import sys

SPEED_CASES = [
    ("speed_torch", "gpt2"),
    ("speed_torch", "llama_7b"),
    ("speed_torch", "llama_405b"),
    ("speed_torch", "ten_times_the_layers"),
    *(("speed_jax", f"{library}_{layers}") for library in ("linen", "nnx") for layers in (12, 48)),
    ("speed_jax", "linen_70b"),
    ("speed_jax", "nnx_70b"),
    ("speed_gate", "many_measurements"),
    ("speed_gate", "unused_plugin"),
]
LIBRARIES = "torch", "transformers", "fvcore", "jax", "flax", "pytest"


def rows_of(module, case):
    code = f"import json, benchmarks.{module} as m; print(json.dumps(m.{case}()))"
    command = [sys.executable, "-W", "ignore", "-c", code]
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True)
    return json.loads(done.stdout.splitlines()[-1])


def print_table(headings, cases):
    print(f"\n| {' | '.join(headings)} |\n|{'---|' * len(headings)}", flush=True)
    for module, case in cases:
        for row in rows_of(module, case):
            print(f"| {' | '.join(row)} |", flush=True)


def main():
    wanted = sys.argv[1:]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in LIBRARIES)
    machine = f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}"
    print(f"{machine}, {versions}")
    if not wanted or "accuracy" in wanted:
        headings = (
            "case",
            "pass",
            "closed form",
            "pytest-flops",
            "FlopCounterMode",
            "fvcore",
            "tabulate",
        )
        print_table(headings, [("accuracy", "pytorch"), ("accuracy", "flax")])
    cases = [case for case in SPEED_CASES if not wanted or set(case) & set(wanted)]
    print_table(("case", "pytest-flops", "beside", "ratio", "target"), cases)


main()
