PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -q -n 2 --dist worksteal
SMOKE := tests/integration/test_smoke.py

.PHONY: install demo test test-slow test-all lint bench

install: $(VENV)/.installed

demo: install
	$(BIN)/swift-ext demo --output output/demo

test: $(VENV)/.installed-test
	$(PYTEST) tests/unit tests/fidelity tests/contracts $(SMOKE)

test-slow: $(VENV)/.installed-test
	$(PYTEST) tests/integration --ignore $(SMOKE)

test-all: test test-slow

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-test
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

$(VENV)/.installed-test: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e '.[test]'
	touch $@ $(VENV)/.installed
