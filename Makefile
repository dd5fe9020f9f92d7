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

# On a warm heap, which takes page faults out of the comparison.
bench: export MALLOC_MMAP_MAX_ := 0
bench: export MALLOC_TRIM_THRESHOLD_ := 8000000000
bench: .venv/bench
	mkdir -p build
	$(BIN)/python benchmarks/layers.py cpu --compile --json build/cpu.json
	$(BIN)/python benchmarks/layers.py odd --turns 31 --json build/odd.json
	$(BIN)/python benchmarks/layers.py odd --turns 31 --threads 1 --json 'build/odd on one thread.json'
	$(BIN)/python benchmarks/layers.py tiny --turns 31 --json build/tiny.json
	$(BIN)/python benchmarks/layers.py interfaces --turns 31 --peers --json build/interfaces.json
	$(BIN)/python benchmarks/chart.py build/*.json --out docs/images/speed.png

# With the Python at hand, which must have PyTorch, Triton, Numba, torchvision and pytest-xdist. Installs nothing.
gpu: export PYTHONPATH := src
gpu:
	$(PYTHON) -m pytest -q -n 12 tests/test_gpu.py tests/test_properties.py tests/test_faults.py tests/test_joint.py \
		-k '(triton or gpu) and not past_32'
	$(PYTHON) -m pytest -q tests/test_gpu.py -k past_32
	$(PYTHON) benchmarks/layers.py gpu --turns 5 --compile '\+.*(56×56|768) bfloat16'
	$(PYTHON) benchmarks/features.py host options
	$(PYTHON) benchmarks/networks.py training joint

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/cli .venv/dev .venv/bench: .venv/%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[$*]'
	touch $@
