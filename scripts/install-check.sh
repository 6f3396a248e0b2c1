#!/bin/sh
# Installs from a wheel, an sdist and a git URL, outside the checkout, and runs the example project.
set -eu
python=$1 torch=$2 checkout=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp -R example_project "$work/project"
cd "$work"

"$python" -m venv builder
builder/bin/python -m pip install -q build
builder/bin/python -m build --outdir dist "$checkout" >/dev/null
"$python" -m venv user

for source in "file://$(echo "$work"/dist/*.whl)" "file://$(echo "$work"/dist/*.tar.gz)" "git+file://localhost$checkout"; do
    echo "== $source"
    user/bin/python -m pip install -q "$torch" "pytest-flops[torch,flax] @ $source"
    (cd project && ../user/bin/python -m pytest -q --flops-report=html)
    test -f user/lib/python*/site-packages/pytest_flops/py.typed
    user/bin/python -m pip uninstall -q -y pytest-flops
done
