PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-slow lint bench gpu

run: .venv/cli
	$(BIN)/normkit bench

test: .venv/dev
	$(BIN)/pytest -q -n 2

test-slow: .venv/dev
	$(BIN)/pytest -q -m slow

# Some of mypy's inferences depend on the order of a set, so the seed is fixed.
lint: export PYTHONHASHSEED := 0
lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/dev
	MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=8000000000 $(BIN)/python benchmarks/layers.py --compile

# With the Python at hand, which must have PyTorch, Triton, Numba, torchvision and pytest-xdist. Installs nothing.
gpu: export PYTHONPATH := src
gpu:
	$(PYTHON) -m pytest -q -n 12 tests/test_gpu.py tests/test_properties.py tests/test_faults.py \
		-k '(triton or test_gpu) and not past_32'
	$(PYTHON) -m pytest -q tests/test_gpu.py -k past_32
	$(PYTHON) benchmarks/layers.py gpu --turns 5 --compile '\+.*(56×56|768) bfloat16'
	$(PYTHON) benchmarks/features.py host options
	$(PYTHON) benchmarks/networks.py training

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/cli .venv/dev: .venv/%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[$*]'
	touch $@
