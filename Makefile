# Each target creates .venv first if need be. It takes Python 3.11 or later.
#
#   make run     check and time every lesson; with no GPU, compile each and print what it uses
#   make test    run the tests; those that need a GPU are skipped without one
#   make lint    check formatting, style and types
#   make docs    rewrite the published figures and the chart from benchmarks/results/
#
# ARGS goes to the command: make run ARGS=bench, make test ARGS="-k 09-pipelining".
# TORCH chooses the release of PyTorch in a new .venv: make test TORCH=torch==2.13.0.

PYTHON ?= python3
TORCH ?= torch
BIN := .venv/bin

.PHONY: run test lint docs
.DELETE_ON_ERROR:

run: .venv/.installed
	$(BIN)/gemmladder $(ARGS)

test: .venv/.installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 16 $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy

docs: .venv/.installed
	$(BIN)/python benchmarks/publish.py

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"gemmladder needs Python 3.11 or later: name one, as in make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install '$(TORCH)' --editable .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install '$(TORCH)' --editable '.[dev]'
	touch .venv/.installed $@
