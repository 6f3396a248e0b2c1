#!/bin/sh
# This script installs from a wheel and from a git URL, outside the checkout. Each install records
# and checks baselines in a copy of the example project, and estimates a time on a named device.
set -eu
python=$1 checkout=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp -R example_project "$work/project"
cd "$work/project"

"$python" -m venv "$work/user"
python=$work/user/bin/python
"$python" -m pip install -q 'pip>=25.1' build
"$python" -m pip install -q --group "$checkout/pyproject.toml:frameworks"
# This builds the wheel from the sdist, so it checks both.
"$python" -m build --outdir "$work/dist" "$checkout" >/dev/null

for source in "file://$(echo "$work"/dist/*.whl)" "git+file://localhost$checkout"; do
    echo "== $source"
    "$python" -m pip install -q "pytest-flops[torch,flax] @ $source"
    test -f "$work"/user/lib/python*/site-packages/pytest_flops/py.typed
    rm -rf tests/__flops__ flops-report.html
    "$python" -m pytest -q tests/test_convnet.py tests/test_tagger.py --flops-update-baseline
    "$python" -m pytest -q tests/test_convnet.py tests/test_tagger.py --flops-report=html
    test -s tests/__flops__/test_convnet.json
    test -s flops-report.html
    "$python" - <<'PYTHON'
import torch
from pytest_flops import count, spec

model = torch.nn.Linear(8192, 8192, device="meta", dtype=torch.bfloat16)
report = count.using(device="h100", backward=False)(model, spec(8192, 8192, dtype="bfloat16"))
at_peak_rate = 2 * 8192**3 / 989e12
assert at_peak_rate < report.seconds < 3 * at_peak_rate, report
assert report.fits and report.device.fitted_on, report
PYTHON
    "$python" -m pip uninstall -q -y pytest-flops
done
