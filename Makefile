PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
# The tests start hundreds of Pythons. Each module is compiled once, when it is first imported.
unexport PYTHONDONTWRITEBYTECODE

KERNEL_SOURCES := $(wildcard fastcloze/kernels/*.[ch]) fastcloze/kernels/build.py
KERNELS := fastcloze/kernels/.built

.PHONY: demo test test-full test-optimum test-pytorch lint bench bench-full gpu-report

demo: $(VENV)/.core $(KERNELS)
	$(BIN)/fastcloze score examples/cloze.csv

# A file's tests share a worker, and so their fixtures. The third worker runs while one waits for Ray.
test: $(VENV)/.dev $(KERNELS)
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

test-full: $(VENV)/.dev $(KERNELS)
	$(BIN)/pytest -m ""

# These need PyTorch and transformers 4, so each has an environment of its own.
# The first also has the oldest numpy, polars and pyarrow, and runs the core's tests on them.
test-optimum: $(VENV)-optimum/.optimum $(KERNELS)
	$(VENV)-optimum/bin/pytest $(MARKS) tests/optimum/test_*.py tests/export/test_export.py \
		tests/export/test_long_sequences.py tests/engine tests/studies tests/cli \
		tests/kernels/test_operators.py tests/test_stored.py \
		tests/cuda/test_streams_dry_run.py tests/cuda/test_causal_dry_run.py \
		--ignore=tests/studies/test_dce.py --ignore=tests/engine/test_published.py

# The newest transformers with PyTorch, which lies beside the environment so that `make test` lacks it.
test-pytorch: $(VENV)/.dev $(VENV)-torch/.torch $(KERNELS)
	PYTHONPATH=$(abspath $(VENV)-torch) $(BIN)/pytest --numprocesses 2 $(MARKS) tests/pytorch/test_*.py

$(VENV)-torch/.torch: | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile --upgrade --target $(@D) "$(TORCH)"
	touch $@

# ONLY picks by name, as in `make bench ONLY=precisions`. bench-full adds the slow parts.
bench-full: MARKS := -m ""
bench bench-full: $(VENV)-peers/.peers $(KERNELS)
	$(VENV)-peers/bin/pytest $(MARKS) -k "$(ONLY)" tests/benchmarks/test_*.py

# The oldest ONNX Runtime is built for CUDA 12, whose headers and NVRTC the dry run needs.
$(VENV)-optimum/.optimum: OLDEST := --constraint tests/floors.txt \
	$(foreach part,nvrtc runtime,"nvidia-cuda-$(part)-cu12; sys_platform == 'linux' and platform_machine == 'x86_64'")
$(VENV)-optimum/.optimum $(VENV)-peers/.peers: pyproject.toml tests/floors.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile "$(TORCH)"
	$(@D)/bin/pip install --quiet --no-compile $(OLDEST) -e ".[test,$(subst .,,$(@F))]"
	touch $@

# transformers 5.40 is to rename the argument by which the tuned loop passes keys and values.
# For a driver older than 580, give CUDA=cuda12 and a GPU_TORCH that was built for CUDA 12.
CUDA ?= cuda
GPU_TORCH ?= torch
gpu-report: $(VENV)-gpu/.gpu
	$(VENV)-gpu/bin/python -m tests.cuda.report --pytest="-n 4"

$(VENV)-gpu/.gpu: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet "$(GPU_TORCH)" -e ".[$(CUDA)]" "transformers<5.40" pytest pytest-xdist
	touch $@

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Without a compiler this only says so, because everything but int16 runs without the kernels.
$(KERNELS): $(KERNEL_SOURCES)
	-$(PYTHON) -m fastcloze.kernels && touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet -e .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --no-compile -e ".[dev]"
	touch $@ $(VENV)/.core
