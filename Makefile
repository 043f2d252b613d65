PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: demo test test-full lint bench

demo: $(VENV)/.core
	$(BIN)/fastcloze score examples/cloze.csv

test: $(VENV)/.dev
	$(BIN)/pytest

test-full: $(VENV)/.dev
	$(BIN)/pytest -m ""

# The peers need PyTorch and transformers 4, so they get an environment of their own.
bench: $(VENV)-peers/.peers
	$(VENV)-peers/bin/pytest tests/benchmarks/test_*.py

$(VENV)-peers/.peers: pyproject.toml
	$(PYTHON) -m venv $(VENV)-peers
	$(VENV)-peers/bin/pip install --quiet "$(TORCH)"
	$(VENV)-peers/bin/pip install --quiet -e ".[dev,peers]"
	touch $@

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e ".[dev]"
	touch $@ $(VENV)/.core
