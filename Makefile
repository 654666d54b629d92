# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt torch==2.13.0
STANDIN := tests/cuda-standin/run

.PHONY: demo test test-cuda test-ray test-torch-2.11 lint bench

demo: .venv/base
	$(BIN)/prefetch demo

test: .venv/dev
	$(BIN)/python -m pytest

# On a GPU where there is one; else on the stand-in runtime, with each test over 20 seeds.
test-cuda: .venv/dev
	if $(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then \
		$(BIN)/python -m pytest --only cuda; \
	else \
		$(STANDIN) --gpus 2 -- $(BIN)/python -m pytest --only cuda; \
	fi

test-ray: .venv/dev
	$(BIN)/python -m pytest --only ray

test-torch-2.11: .venv/dev
	$(STANDIN) --torch 2.11.0 --gpus 0 -- $(BIN)/python -m pytest

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/bench
	$(BIN)/python benchmarks/run.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e .
	touch $@

.venv/dev .venv/bench: .venv/%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e '.[$*]'
	touch $@
