# The environments live outside the checkout, because Inferless uploads the whole folder.
ENVS ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/mistral-serve
PYTHON ?= python3
MODEL ?= demo
WORKERS ?= 2
BIN := $(ENVS)/venv/bin
export RUFF_CACHE_DIR := $(ENVS)/ruff
export MYPY_CACHE_DIR := $(ENVS)/mypy

# Each stamp names the checkout and its requirements, so that a change of either installs again.
STAMP := $(shell (pwd; cat pyproject.toml) | cksum | cut -d' ' -f1)
BASE := $(ENVS)/venv/base-$(STAMP)
DEV := $(ENVS)/venv/dev-$(STAMP)

.PHONY: run install lint test-models test test-slow benchmark gpu-check

run: $(BASE)  ## Answer a question about the bundled picture.
	$(BIN)/mistral-serve ask "What does the sign say?" --image examples/sign.png --max-tokens 60 --model "$(MODEL)"

install: $(DEV)  ## Install every extra and the development tools.

lint: $(DEV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test-models: $(DEV)
	$(BIN)/python -m testbed

# Reordered, files with few tests would come last. Those are the longest, and would leave a worker idle.
test: $(DEV)  ## Lint, types and tests.
	$(MAKE) --no-print-directory -j2 lint test-models
	$(BIN)/pytest -n $(WORKERS) --dist loadfile --no-loadscope-reorder

test-slow: $(DEV)  ## Soaks, other people's clients and other long runs.
	$(BIN)/pytest -m slow

benchmark: $(DEV)  ## Ours beside transformers, on the CPU.
	$(BIN)/python -m benchmarks.throughput

gpu-check:  ## The GPU tests and the benchmarks at the real shapes, in the active environment. Installs nothing.
	$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("gpu-check: torch sees no CUDA GPU")'
	$(PYTHON) -m pytest tests/test_gpu.py
	$(PYTHON) -m benchmarks.matmuls
	$(PYTHON) -m benchmarks.quantizing
	$(PYTHON) -m benchmarks.callers
	$(PYTHON) -m benchmarks.throughput --real-shapes

$(BIN)/python:
	$(PYTHON) -m venv $(ENVS)/venv

$(BASE): | $(BIN)/python
	rm -f $(ENVS)/venv/base-* $(ENVS)/venv/dev-*
	$(BIN)/python -m pip install -e .
	touch $@

$(DEV): | $(BIN)/python
	rm -f $(ENVS)/venv/base-* $(ENVS)/venv/dev-*
	$(BIN)/python -m pip install -e '.[dev,inferless,mlflow,ray]'
	touch $(BASE) $@

-include tests/runtime.mk
-include tests/clients.mk
