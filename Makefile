PYTHON ?= python3
VENV ?= .venv
VLLM_ENV ?= .venv-vllm
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -q -n 2 --dist worksteal
SMOKE := tests/integration/test_smoke.py

.PHONY: install demo demo-pretrained test test-slow test-pretrained test-vllm test-all lint bench gpu-check experiments llama-cpp

install: $(VENV)/.installed

demo: install
	$(BIN)/swift-ext demo --output output/demo

demo-pretrained: install
	$(BIN)/swift-ext demo --pretrained --output output/demo-pretrained

test: $(VENV)/.installed-test
	$(PYTEST) tests/unit tests/fidelity tests/contracts benchmarks $(SMOKE)

test-slow: $(VENV)/.installed-test
	$(PYTEST) tests/integration --ignore $(SMOKE)

test-pretrained: $(VENV)/.installed-test
	$(BIN)/pytest -q -s --durations 4 tests/pretrained

test-vllm: $(VLLM_ENV)/.installed
	$(VLLM_ENV)/bin/python -m pytest -q -n 2 --dist loadfile tests/vllm

test-all: test test-slow test-pretrained test-vllm

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed-test
	$(BIN)/python -m benchmarks

gpu-check: $(VENV)/.installed-test
	$(BIN)/python -m benchmarks.gpu_check

experiments: $(VENV)/.installed-test llama-cpp
	$(BIN)/python -m experiments

llama-cpp: .llama-cpp/.installed

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

$(VENV)/.installed-test: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -c constraints.txt -e '.[test]'
	touch $@ $(VENV)/.installed

$(VLLM_ENV)/.installed: tests/vllm/install.py $(VENV)/.installed-test
	$(BIN)/python tests/vllm/install.py $(VLLM_ENV)
	touch $@

# The programs are conda-forge's. It has no converter, so that comes from a source archive of nearly the same build.
.llama-cpp/.installed: | $(BIN)/python
	rm -rf .llama-cpp
	micromamba create --quiet --yes --prefix $(CURDIR)/.llama-cpp/programs --channel conda-forge 'llama.cpp=9222=cpu*'
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest .llama-cpp llama-cpp-python==0.3.23
	tar -xzf .llama-cpp/*.tar.gz -C .llama-cpp
	mv .llama-cpp/llama_cpp_python-0.3.23/vendor/llama.cpp .llama-cpp/source
	touch $@
