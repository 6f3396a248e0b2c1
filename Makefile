# Each target makes the virtual environment that it needs, under .venvs/.
PYTHON ?= python3
NEWER_PYTHON ?= python3.12
JOBS ?= 2

TORCH := torch==2.13.0
VISION := torch==2.14.1 torchvision==0.29.1

.PHONY: demo test matrix install-check zoo bench clean

demo: .venvs/demo/ready
	@sh scripts/demo.sh "$(CURDIR)/.venvs/demo/bin/python"

test: .venvs/test/ready
	.venvs/test/bin/ruff check .
	.venvs/test/bin/ruff format --check .
	.venvs/test/bin/mypy
	.venvs/test/bin/lint-imports
	.venvs/test/bin/python -m pytest -q -n $(JOBS)
	cd example_project && ../.venvs/test/bin/python -m pytest -q -p no:asyncio

MATRIX := no-framework torch-alone oldest-flax newest-flax
matrix: $(MATRIX:%=.venvs/%/ready) install-check
	for name in $(MATRIX); do echo "== $$name"; .venvs/$$name/bin/python -m pytest -q -n $(JOBS) || exit 1; done

install-check:
	sh scripts/install-check.sh "$(PYTHON)" "$(TORCH)"

zoo: .venvs/zoo/ready
	.venvs/zoo/bin/python -c 'import timm, torchvision'
	.venvs/zoo/bin/python -m pytest -q tests/engines/torch

bench: .venvs/bench/ready
	@.venvs/bench/bin/python -m benchmarks $(CASES)

clean:
	rm -rf .venvs

.venvs/demo/ready: PACKAGES = $(TORCH) -e '.[flax]'
.venvs/test/ready: PACKAGES = $(TORCH) -e '.[flax]' --group test --group lint --group models
.venvs/bench/ready: PACKAGES = $(TORCH) -e '.[flax]' --group bench
.venvs/zoo/ready: PACKAGES = $(VISION) timm -e . --group test
.venvs/no-framework/ready: PACKAGES = -e . --group test --group oldest
.venvs/torch-alone/ready: PACKAGES = $(TORCH) -e . --group test
.venvs/oldest-flax/ready: PACKAGES = jax==0.10.0 flax==0.12.8 -e . --group test --group oldest
.venvs/newest-flax/ready: PACKAGES = -e '.[flax]' equinox optax --group test
.venvs/newest-flax/ready: override PYTHON = $(NEWER_PYTHON)

.venvs/%/ready: pyproject.toml Makefile
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install -q 'pip>=25.1'
	$(@D)/bin/python -m pip install -q $(PACKAGES)
	@touch $@
