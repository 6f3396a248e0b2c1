#!/bin/sh
# This script runs a copy of the example project, and then makes three costly changes in that copy.
set -eu
python=$1
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -R example_project/. "$copy"
cd "$copy"
export PYTHONDONTWRITEBYTECODE=1

printf '\n### 1. The example project keeps to its budgets.\n\n'
"$python" -m pytest -q --ignore tests/test_decoder.py

printf '\n### 2. Where a compiled training step spends its time, on each of 8 H100s.\n\n'
"$python" -m pytest -q tests/test_decoder.py --flops-report=term

# This edits a model with a sed command, expects a test to fail with a cause, and undoes the edit.
caught() {
    model=$1 edit=$2 test=$3 cause=$4
    cp "$model" original
    sed "$edit" original >"$model"
    status=0
    "$python" -m pytest -q "$test" >output || status=$?
    mv original "$model"
    cat output
    [ "$status" -eq 1 ]
    grep -q "$cause" output
}

printf '\n### 3. Someone runs attention in float32, which no flash kernel can. It must fail.\n\n'
caught models/decoder.py 's/attention(q, k, v,/attention(q.float(), k.float(), v.float(),/' \
    tests/test_decoder.py 'attention moved from'

printf '\n### 4. A print is left in the MLP, and breaks the compiled graph.\n\n'
caught models/decoder.py 's/return self.down(hidden)/print(end=""); &/' \
    tests/test_decoder.py 'a new graph break'

printf '\n### 5. A slip turns checkpointing off in training. FLOPs fall, and memory grows.\n\n'
caught models/gpt.py 's/and self.training/and not self.training/' \
    tests/test_gpt.py::test_training_memory 'lost checkpointing'
