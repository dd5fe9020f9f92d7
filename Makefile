PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-slow lint bench gpu

run: .venv/cli
	$(BIN)/normkit bench

test: .venv/dev
	$(BIN)/pytest -q -n 2

# The largest tensors go first, in a process of their own: the other tests' compilers hold gigabytes.
test-slow: .venv/libraries
	$(BIN)/pytest -q -m slow tests/test_stress.py
	$(BIN)/pytest -q -m slow --ignore tests/test_stress.py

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
	$(BIN)/python benchmarks/layers.py random --turns 21 --json build/random.json
	$(BIN)/python benchmarks/layers.py tiny --turns 31 --json build/tiny.json
	$(BIN)/python benchmarks/layers.py interfaces --turns 31 --peers --json build/interfaces.json
	$(BIN)/python benchmarks/chart.py build/*.json --out docs/images/speed.png

# With the Python at hand, which must have PyTorch, Triton, Numba, torchvision, scikit-learn, tabulate and pytest-xdist.
# It installs nothing. ARGS may name stages, or say --rehearse to run them all without a GPU.
OUT ?= build/gpu
gpu: export PYTHONPATH := src:benchmarks:tests
gpu:
	$(PYTHON) -m gpu --out '$(OUT)' $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/cli .venv/dev .venv/libraries .venv/bench: .venv/%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e '.[$*]'
	touch $@
