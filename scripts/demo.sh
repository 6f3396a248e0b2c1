#!/bin/sh
# Runs a copy of the example project, then widens a layer in that copy.
set -eu
python=$1
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -R example_project/. "$copy"
cd "$copy"
export PYTHONDONTWRITEBYTECODE=1

printf '\n### 1. The example project keeps to its budgets.\n\n'
"$python" -m pytest -q

printf '\n### 2. Where the vision transformer spends its FLOPs.\n\n'
"$python" -m pytest -q tests/test_vit.py --flops-report=term

printf "\n### 3. Someone widens the GPT's MLP from 1024 to 1152. This failure is the point.\n\n"
sed 's/hidden: int = 1024/hidden: int = 1152/' models/gpt.py >widened
mv widened models/gpt.py
status=0
"$python" -m pytest -q tests/test_gpt.py::test_training || status=$?
[ "$status" -eq 1 ]
