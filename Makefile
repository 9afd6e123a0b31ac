PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
C_SOURCES := $(wildcard kvbus/transport/copy/*.[ch] kvbus/manager/*.c)

# The tests start hundreds of interpreters, and each would compile kvbus anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long lint test-install test-rdma test-gpu test-engines test-latest test-deploy test-compose sim fuzz soak bench clean

demo: $(READY)
	$(BIN)/kvbus demo $(ARGS)

test: $(READY)
	$(BIN)/pytest -q -n 3 -m "not long" $(ARGS)

test-long: $(READY)
	$(BIN)/pytest -q -n 3 -m long $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test-install: $(READY)
	PYTHON=$(BIN)/python tests/install.sh

test-rdma:
	tests/rdma/run $(ARGS)

test-gpu:
	PYTHON='$(PYTHON)' tests/gpu/run $(ARGS)

test-engines: $(READY)
	tests/engines/run $(ARGS)

test-latest: $(READY)
	tests/engines/run --short sglang-latest vllm-latest $(ARGS)

test-deploy: $(READY)
	tests/deploy/run $(ARGS)

test-compose: $(READY)
	tests/deploy/compose $(ARGS)

sim: $(READY)
	$(BIN)/python -m tests.sim --rooms 1000000

fuzz: $(READY)
	$(BIN)/python -m tests.fuzz 100 100

soak: $(READY)
	$(BIN)/kvbus bench --chaos --rooms 100000

bench: $(READY)
	benchmarks/run $(ARGS)

$(READY): pyproject.toml setup.py $(C_SOURCES)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

clean:
	rm -rf .venv .rdma .gpu .engines build dist *.egg-info kvbus/transport/copy/*.so kvbus/manager/*.so
