# Each target makes the virtual environment that it needs, under .venvs/.
PYTHON ?= python3
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.13
JOBS ?= 2
# DEMO_ENV=test saves an install where `make test` has run.
DEMO_ENV ?= demo
# These slow files would take `make test` over ten minutes, so `make matrix` runs them.
SWEEPS = tests/engines/test_keras.py tests/engines/test_parity.py \
	tests/engines/torch/distributed/test_compiled_blocks.py \
	tests/engines/torch/distributed/test_gloo.py tests/engines/torch/test_extensions.py \
	tests/engines/torch/test_zoo_hugging_face.py tests/plugin/test_regressions.py

.PHONY: demo test matrix install-check zoo bench estimates clean

demo: .venvs/$(DEMO_ENV)/ready
	@sh scripts/demo.sh "$(CURDIR)/.venvs/$(DEMO_ENV)/bin/python"

test: .venvs/test/ready
	.venvs/test/bin/ruff check .
	.venvs/test/bin/ruff format --check .
	.venvs/test/bin/mypy
	.venvs/test/bin/lint-imports
	.venvs/test/bin/python -m pytest -q -n $(JOBS) $(addprefix --ignore=,$(SWEEPS))
	cd example_project && ../.venvs/test/bin/python -m pytest -q -p no:asyncio

matrix: .venvs/test/ready .venvs/no-framework/ready .venvs/oldest/ready .venvs/newest/ready
	.venvs/test/bin/python -m pytest -q -n $(JOBS) $(SWEEPS)
	.venvs/no-framework/bin/python -m pytest -q -n $(JOBS)
	.venvs/oldest/bin/python -m pytest -q -n $(JOBS) tests/engines
	.venvs/newest/bin/python -m pytest -q -n $(JOBS) tests/engines
	sh scripts/swap-baselines.sh "$(CURDIR)/.venvs/oldest/bin/python" "$(CURDIR)/.venvs/newest/bin/python"

install-check:
	sh scripts/install-check.sh "$(PYTHON)"

zoo: .venvs/zoo/ready .venvs/test/ready
	.venvs/zoo/bin/python -c 'import timm, torchvision'
	.venvs/zoo/bin/python -m pytest -q -m '' tests/engines/torch
	.venvs/test/bin/python -m pytest -q -m slow

bench: .venvs/bench/ready
	@.venvs/bench/bin/python -m benchmarks $(if $(WRITE),--write) $(CASES)

# MEASUREMENTS is the folder of published timings that docs/estimates.md describes.
estimates: .venvs/estimates/ready
	.venvs/estimates/bin/python -m benchmarks.estimates $(MEASUREMENTS) --count all
	.venvs/estimates/bin/python -m benchmarks.estimates $(MEASUREMENTS)

clean:
	rm -rf .venvs

.venvs/demo/ready: PACKAGES = --group frameworks
.venvs/test/ready: PACKAGES = --group frameworks --group test --group lint --group models
.venvs/bench/ready: PACKAGES = --group frameworks --group bench
.venvs/zoo/ready: PACKAGES = torch==2.14.1 torchvision==0.29.1 timm --group test
.venvs/estimates/ready: PACKAGES = torch==2.14.1 torchvision==0.29.1 timm jax==0.10.2 pyarrow
.venvs/no-framework/ready: PACKAGES = --group test --group lower-bounds
.venvs/oldest/ready: PACKAGES = --group test --group oldest
.venvs/oldest/ready: override PYTHON = $(OLDEST_PYTHON)
.venvs/newest/ready: PACKAGES = --group test --group newest
.venvs/newest/ready: override PYTHON = $(NEWEST_PYTHON)

.venvs/%/ready: pyproject.toml Makefile
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install -q 'pip>=25.1'
	$(@D)/bin/python -m pip install -q -e . $(PACKAGES)
	@touch $@
