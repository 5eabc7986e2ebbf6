PYTHON ?= python3
# Drivers before 580 need CUDA 12's libraries. With no driver, either builds the kernels.
DRIVER := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | sed -n '1s/\..*//p')
CUDA ?= $(shell [ "$(or $(DRIVER),580)" -ge 580 ] && echo cu13 || echo cu12)
# The constraints hold CUDA 13's versions.
PINS := $(if $(filter cu13,$(CUDA)),--constraint constraints.txt)
# NVIDIA's wheels exist for Linux and Windows; elsewhere the demo runs on the CPU and builds nothing.
DEMO_EXTRAS := $(if $(filter Darwin,$(shell uname -s)),,[$(CUDA)])
COMMA := ,
TEST_EXTRAS := [$(CUDA),test$(if $(DRIVER),$(COMMA)test-$(CUDA))]
KERNELS := $(shell find src examples tests -name '*.cuh' -o -name '*.[ch]pp' -o -name '*.[ch]')
BIN := .venv/bin
# Each core has a worker, so the threads of PyTorch and NumPy would only wait for each other.
PYTEST = OMP_NUM_THREADS=1 $(<D)/bin/pytest --numprocesses auto --maxprocesses 8 --dist worksteal --quiet
FLOOR_TESTS := tests/unit tests/driver tests/compiler/test_builds.py tests/everywhere/test_aten_operators.py \
	tests/everywhere/test_autograd.py tests/everywhere/test_dynamic_range.py tests/everywhere/test_training_steps.py \
	tests/everywhere/test_indexing.py tests/everywhere/test_ranges.py \
	-k 'not emulator and (sm_90 or not test_builds)'

.PHONY: demo test test-quick test-floors test-long test-wheel test-install lint format clean

demo: .venv-demo/installed
	.venv-demo/bin/convsmith demo

test: .venv/installed
	$(PYTEST) --in-turns --seeds 6

test-quick: .venv/installed
	$(PYTEST) --quick --seeds 2

test-floors: .venv-floors/installed
	$(PYTEST) --in-turns --seeds 2 $(FLOOR_TESTS)

test-long: .venv/installed
	$(PYTEST) --seeds 300

test-wheel:
	PYTHON=$(PYTHON) .ci/install wheel $(if $(DEMO_EXTRAS),$(CUDA))

test-install:
	PYTHON=$(PYTHON) .ci/install

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(KERNELS)

format: .venv/installed
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(KERNELS)

clean:
	rm -rf .venv .venv-demo .venv-floors

.venv-demo/installed: EXTRAS := $(DEMO_EXTRAS)
.venv/installed: EXTRAS := $(TEST_EXTRAS)
.venv-demo/installed .venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "convsmith needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(PINS) --editable '.$(EXTRAS)'
	@touch $@

# PyTorch's wheel asks for an NVRTC below our floor, so it goes in first, and ours then replaces that one.
.venv-floors/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet $$($(PYTHON) .ci/floors.py torch) torchvision
	$(@D)/bin/pip install --quiet $$($(PYTHON) .ci/floors.py cu12 images onnx) --editable . \
		expecttest hypothesis jax onnxruntime onnxscript pytest pytest-xdist scipy
	$(@D)/bin/pip install --quiet --no-deps timm
	@touch $@
