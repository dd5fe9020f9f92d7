PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-slow lint bench

run: .venv/cli
	$(BIN)/normkit bench

test: .venv/dev
	$(BIN)/pytest -q -n 2

test-slow: .venv/dev
	$(BIN)/pytest -q -m slow

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/dev
	MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=8000000000 $(BIN)/python benchmarks/layers.py --compile

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/cli .venv/dev: .venv/%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[$*]'
	touch $@
