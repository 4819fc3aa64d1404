PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
HOST_SOURCES := setup.py pyproject.toml $(wildcard accel/*/*.pyx accel/*/*.pxd)
STUBS := $(subst /,.,$(basename $(wildcard accel/*/*.pyi)))
GPU_SUPPORT := $(if $(shell command -v nvidia-smi),$(VENV)/cuda.installed)

.PHONY: demo test test-all lint bench gpu-check

demo: $(VENV)/built $(GPU_SUPPORT)
	$(BIN)/python -m accel demo

# Two workers share the cores, so idle threads must sleep, not spin.
test: $(VENV)/built $(VENV)/dev.installed
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n 2 --dist worksteal

test-all: export ASSEMBLE_FOR_ALL_GPUS = 1
test-all: test
	$(BIN)/python -m pytest -q -m slow

lint: $(VENV)/built $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest --mypy-config-file pyproject.toml --ignore-missing-stub --ignore-disjoint-bases $(STUBS)

# For example: make bench BENCH="models --compile"
bench: $(VENV)/built $(VENV)/dev.installed
	$(BIN)/python -m benchmarks $(BENCH)

# With no network: in .venv if `make test` has filled it, else with whatever $(PYTHON) has installed.
# For example: make gpu-check REPORT=h100.txt CHECK="--only kernels"
REPORT ?= gpu-report.txt
gpu-check:
	$(if $(wildcard $(VENV)/dev.installed),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check --report "$(REPORT)" $(CHECK)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo.installed: | $(BIN)/python
$(VENV)/cuda.installed: $(VENV)/demo.installed
$(VENV)/dev.installed: $(VENV)/cuda.installed
$(VENV)/%.installed: requirements/%.txt
	$(INSTALL) -c requirements/demo.txt -r $<
	touch $@

$(VENV)/built: $(VENV)/demo.installed $(HOST_SOURCES)
	$(INSTALL) --no-deps --editable .
	touch $@
