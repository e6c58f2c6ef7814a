PYTHON ?= python3
BIN := .venv/bin
# Two test processes of one thread each. Tests of threading set their own count.
ONE_THREAD := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive
PYTEST := -m pytest -q -n 2
WITH_A_GPU := tests/pretend_gpu --if-needed
# A Python that has the oldest torch that we support. If it is given, `make test-all` tests CUDA there too.
OLDEST_PYTHON ?=

.PHONY: demo test test-all lint bench gpu-check

demo: .venv/has-examples
	$(BIN)/python examples/mnist_mlp.py

test: lint
	$(ONE_THREAD) $(BIN)/python $(PYTEST) -m "not cuda and not slow"
	$(ONE_THREAD) $(BIN)/python $(WITH_A_GPU) $(PYTEST) -m "cuda and not slow" tests/backends/cuda

test-all: lint
	$(ONE_THREAD) $(BIN)/python $(PYTEST) -m "not cuda"
	$(ONE_THREAD) $(BIN)/python $(WITH_A_GPU) $(PYTEST) -m cuda
	$(if $(OLDEST_PYTHON),$(ONE_THREAD) $(OLDEST_PYTHON) $(WITH_A_GPU) $(PYTEST) -m cuda)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/has-bench
	$(BIN)/python -m benchmarks

# Uses the machine's own Python, and installs nothing. ROUND picks one of three, and OUT the folder for results.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(if $(ROUND),--round $(ROUND)) $(if $(OUT),--out "$(OUT)") $(if $(SMALL),--small)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
