#!/bin/sh
# Runs a copy of the example project, then makes two costly changes in that copy.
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

# Edits the GPT with a sed command, expects one test to fail, and takes the edit back.
caught() {
    cp models/gpt.py original
    sed "$1" original >models/gpt.py
    status=0
    "$python" -m pytest -q "tests/test_gpt.py::$2" || status=$?
    mv original models/gpt.py
    [ "$status" -eq 1 ]
}

printf "\n### 3. Someone widens the GPT's MLP from 1024 to 1152. This failure is the point.\n\n"
caught 's/hidden: int = 1024/hidden: int = 1152/' test_training

printf '\n### 4. A slip turns checkpointing off in training. FLOPs fall, and memory grows.\n\n'
caught 's/and self.training/and not self.training/' test_training_memory
