#!/bin/sh
# This script takes the Pythons of two environments. Each must pass the example project's committed
# baselines and those that the other one records, and both must count the same matmul FLOPs.
set -eu
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export PYTHONDONTWRITEBYTECODE=1

record() {
    cp -R example_project "$work/$1"
    (
        cd "$work/$1"
        "$2" -m pytest -q -p no:asyncio --flops-report=json
        "$2" -m pytest -q -p no:asyncio --flops-update-baseline
    )
}

record first "$1"
record second "$2"
cd "$work"
(cd first && "$2" -m pytest -q -p no:asyncio)
(cd second && "$1" -m pytest -q -p no:asyncio)

"$1" - first/flops-report.json second/flops-report.json <<'PYTHON'
import json
import pathlib
import sys

first, second = (
    {
        (item["test"], item["name"]): item["count"]["matmul"]
        for item in json.loads(pathlib.Path(path).read_text())["measurements"]
    }
    for path in sys.argv[1:]
)
if first != second:
    sys.exit(f"The matmul figures differ between the environments:\n{first}\n{second}")
PYTHON
