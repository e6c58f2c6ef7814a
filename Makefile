PYTHON ?= python3
BIN := .venv/bin
# Two test processes of one thread each. Tests of threading set their own count.
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n 2

.PHONY: demo test test-all lint bench gpu-check

demo: .venv/has-examples
	$(BIN)/python examples/mnist_mlp.py

test: lint
	$(PYTEST)

test-all: lint
	$(PYTEST) -m ""

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/has-bench
	$(BIN)/python -m benchmarks

# Uses the machine's own Python, and installs nothing.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
