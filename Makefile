PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE := $(shell find csrc -type f -not -name '*.pyc')

.PHONY: demo test lint docs gpu wheels ptx aarch64 sweep

demo: $(VENV)/.package
	$(BIN)/fusedformer demo

test: $(VENV)/.installed
	$(BIN)/pytest -n auto --dist worksteal $(ARGS)

# The shared suite on the executed PTX of both GPU backends. Most of its time goes to Triton's compiler.
PTX_BACKENDS ?= cuda-sm_80,cuda-sm_90,triton-sm_80,triton-sm_90
ptx: $(VENV)/.installed
	BACKENDS=$(PTX_BACKENDS) $(BIN)/pytest -n auto --dist worksteal -k sm_ $(ARGS)

# The shared suite on the CPU kernels for Arm. Needs Debian's g++-aarch64-linux-gnu and qemu-user.
# Tensors are copied to the emulator and back, which rules out those of 2^31 elements.
aarch64: $(VENV)/.installed
	BACKENDS=cpu-aarch64 $(BIN)/pytest -k "aarch64 and not 2_to_the_31" $(ARGS)

# Every architecture of the installed transformers. Delete the file to start again.
sweep: $(VENV)/.installed
	mkdir -p results
	$(BIN)/python tests/sweep.py results/sweep.jsonl $(ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --explicit-package-bases setup.py csrc/build.py scripts

# Rewrites docs/benchmarks.md, its plots and the README's table from the committed results.
docs: $(VENV)/.installed
	$(BIN)/fusedformer bench --report $(sort $(wildcard benchmarks/results/*.json)) --out docs --readme README.md

gpu:
	$(PYTHON) scripts/gpu.py

# Fetches what `make gpu` needs on a machine that has torch, Triton and numpy but no network.
wheels:
	$(PYTHON) -m pip download --no-deps --only-binary :all: --dest wheels $(ARGS) -r scripts/gpu-requirements.txt

$(VENV)/.package: pyproject.toml setup.py $(NATIVE)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# The tests are developed against this release of torch. They need the Python of .python-version,
# since ONNX Runtime has no build for a later one.
$(VENV)/.installed: pyproject.toml setup.py $(NATIVE)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet torch==2.16.0 --editable '.[dev]'
	touch $@ $(VENV)/.package
