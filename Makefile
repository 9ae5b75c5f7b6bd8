PYTHON ?= python3
BIN := .venv/bin
export OPENBLAS_NUM_THREADS ?= 1

.PHONY: install demo test test-fast lint bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --constraint constraints.txt -e '.[all,dev]'
	touch $@

demo: install
	$(BIN)/firstlight demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/pytest -q -n 2 --dist worksteal --durations 15

test-fast: install
	$(BIN)/pytest -q -n 2 -m 'not slow'

bench: install
	$(BIN)/python -m benchmarks.$(or $(NAME),$(error Name one of benchmarks/, as in `make bench NAME=recall`)) $(ARGS)
