# Each target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# CUDA 13 needs driver 580.
EXTRAS := test$(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | \
  awk 'NR == 1 && /^[0-9]/ { print (int($$1) >= 580 ? ",cuda13" : ",cuda12") }')
NATIVE_SOURCES := $(shell find ffi benchmarks tests -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test lint headers format wheel bench bench-delays report clean

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

test: $(VENV)/testable
	$(BIN)/python -m pytest -n auto $(PYTEST_ARGS)

lint: $(VENV)/linters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(BIN)/mypy

# Compiles each header alone, so that none relies on what its users happen to include.
headers: $(VENV)/testable
	$(BIN)/python -m pip install --quiet --group headers
	find ffi benchmarks -name '*.h' -o -name '*.cuh' | xargs -P $(shell nproc) -I {} \
	  nvcc -std=c++17 -arch=sm_90 -Iffi $$($(BIN)/python tools/include_paths.py) \
	  -include {} -x cu -ptx -o /dev/null /dev/null

format: $(VENV)/linters
	$(BIN)/python tools/generate_constants.py
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

# Writes one manylinux wheel with the kernels to dist/, for Python 3.12 and later. It takes such a
# Python to build, and pyenv offers its others only when they are named in PYENV_VERSION.
wheel:
	rm -rf build/wheel
	export PYENV_VERSION="$$(pyenv versions --bare 2>/dev/null | paste -sd:)"; \
	for python in $(PYTHON) python3.12 python3.13 python3.14; do \
	  $$python -c 'import sys; assert sys.version_info >= (3, 12)' 2>/dev/null && exec $$python -m venv build/wheel; \
	done; echo "make wheel needs Python 3.12 or later" >&2; exit 1
	build/wheel/bin/pip install --quiet "pip>=25.1"
	build/wheel/bin/pip install --quiet --group wheel
	JAX_MOE_COMM_CUDA=ON JAX_MOE_COMM_CUDA_ARCHITECTURES=$${JAX_MOE_COMM_CUDA_ARCHITECTURES:-ALL} \
	  build/wheel/bin/pip wheel --no-deps --wheel-dir build/wheel/built .
	PATH="$$PWD/build/wheel/bin:$$PATH" auditwheel repair --exclude libnvshmem_host.so.3 \
	  --wheel-dir dist build/wheel/built/*.whl

# Needs CMake and nvcc, but neither Python nor JAX.
bench:
	cmake -S . -B build/bench -DJAX_MOE_COMM_CUDA=ON
	cmake --build build/bench --parallel $(shell nproc)

# The same with the hooks by which the benchmark delays links.
bench-delays:
	cmake -S . -B build/bench-delays -DJAX_MOE_COMM_CUDA=ON -DJAX_MOE_COMM_FAULT_INJECTION=ON
	cmake --build build/bench-delays --parallel $(shell nproc)

# Runs every benchmark, and writes build/results.
report: bench bench-delays build/bench/empty_call.so
	$(BIN)/python -m pip install --quiet --group bench
	$(BIN)/python benchmarks/report.py $(REPORT_ARGS)

build/bench/empty_call.so: benchmarks/empty_call.cu | bench $(VENV)/installed
	nvcc -shared -Xcompiler -fPIC -arch=native -o $@ $< \
	  -isystem "$$($(BIN)/python -c 'import jax; print(jax.ffi.include_dir())')"

clean:
	rm -rf build $(VENV)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1"

# The tests need kernels with hooks that delay warps. One install replaces the other.
$(VENV)/testable: export JAX_MOE_COMM_FAULT_INJECTION = ON
$(VENV)/installed $(VENV)/testable: pyproject.toml CMakeLists.txt $(filter ffi/%,$(NATIVE_SOURCES)) | $(BIN)/python
	rm -f $(VENV)/installed $(VENV)/testable
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRAS)]"
	touch $@

$(VENV)/linters: $(or $(wildcard $(VENV)/testable),$(VENV)/installed)
	$(BIN)/python -m pip install --quiet --group lint
	touch $@
