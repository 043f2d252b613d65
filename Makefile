PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: demo test test-full test-optimum lint bench

demo: $(VENV)/.core
	$(BIN)/fastcloze score examples/cloze.csv

test: $(VENV)/.dev
	$(BIN)/pytest

test-full: $(VENV)/.dev
	$(BIN)/pytest -m ""

# These need PyTorch and transformers 4, so each has an environment of its own.
test-optimum: $(VENV)-optimum/.optimum
	$(VENV)-optimum/bin/pytest $(MARKS) tests/optimum/test_*.py tests/export/test_export.py \
		tests/export/test_long_sequences.py tests/engine/test_scores.py::test_every_column_matches_transformers

bench: $(VENV)-peers/.peers
	$(VENV)-peers/bin/pytest tests/benchmarks/test_*.py

$(VENV)-optimum/.optimum $(VENV)-peers/.peers: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet "$(TORCH)"
	$(@D)/bin/pip install --quiet -e ".[test,$(subst .,,$(@F))]"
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
