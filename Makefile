PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
SPECOPS_PEERS ?= build/peers
OLDEST_TRITON := $(shell sed -n 's/.*"triton>=\(.*\)".*/\1/p' pyproject.toml)
PARALLEL := --numprocesses=2 --dist=worksteal
BIN := .venv/bin
NATIVE := $(shell find bench csrc examples python_tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

# Or each of the tests' processes compiles its imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: build docs demo quick test peers wheel wheel-check install-check lint format bench gpu

build: .venv/packages
	$(BIN)/python setup.py --quiet build_ext --inplace
	@$(MAKE) --silent .venv/installed $(if $(filter 1,$(SPECOPS_NATIVE)),,build/complete)

.venv/packages: requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("specops needs Python 3.10 or later: make PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -r requirements-dev.txt || { echo "Could not install the packages. With no network, \
	run 'pip download -d FOLDER -r requirements-dev.txt' on a machine like this one, copy FOLDER here, \
	and run make with PIP_NO_INDEX=1 PIP_FIND_LINKS=FOLDER." >&2; exit 1; }
	touch $@

# After the kernels are compiled, as pip would hide that progress.
.venv/installed: pyproject.toml
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@

build/complete:
	touch $@

# These compile only what this machine runs, unless all has been compiled already.
demo quick: export SPECOPS_NATIVE := $(if $(wildcard build/complete),,1)

demo: build
	$(BIN)/python -m bench.demo --model "$(MODEL)"

quick: build
	$(BIN)/python -m pytest -q $(PARALLEL) --quick

test: build build/triton-oldest/installed
	$(BIN)/python -m pytest -q $(PARALLEL)
	$(BIN)/python -m python_tests.shim

build/triton-oldest/installed: pyproject.toml | .venv/packages
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) "triton==$(OLDEST_TRITON)"
	touch $@

# An engine changes the process that imports it, so each plugin's tests have their own.
peers: PEER_TESTS = SPECOPS_PEERS="$(SPECOPS_PEERS)" $(BIN)/python -m pytest -q
peers: build $(SPECOPS_PEERS)/installed
	$(PEER_TESTS) --numprocesses=2 python_tests/peers --ignore=python_tests/peers/plugins
	CUDA_VISIBLE_DEVICES= $(PEER_TESTS) python_tests/peers/plugins/test_vllm_plugin.py
	CUDA_VISIBLE_DEVICES= $(PEER_TESTS) python_tests/peers/plugins/test_sglang_plugin.py

$(SPECOPS_PEERS)/installed: python_tests/peers/requirements.txt python_tests/peers/imported.txt | .venv/packages
	@$(BIN)/python -c 'import sys; sys.version_info >= (3, 11) or sys.exit("The peers need Python 3.11 or later.")'
	@echo "Installing SGLang, vLLM and FlashInfer into $(@D)."
	rm -rf "$(@D)"/vllm-*.dist-info "$(@D)"/sglang-*.dist-info
	$(BIN)/pip install --quiet --no-compile --upgrade --target "$(@D)" -r $(word 2,$^)
	$(BIN)/pip install --quiet --no-deps --no-compile --upgrade --target "$(@D)" -r $<
	touch $@

# torch's library is left out, as it is loaded before ours. setuptools would pack whatever an earlier build left.
wheel: export PATH := $(CURDIR)/$(BIN):$(PATH)
wheel: .venv/packages
	$(BIN)/pip install --quiet auditwheel patchelf
	rm -rf build/lib.* build/wheel dist/specops-*.whl
	SPECOPS_NATIVE= $(BIN)/pip wheel --verbose --no-build-isolation --no-deps --wheel-dir build/wheel .
	$(BIN)/auditwheel repair --exclude libtorch_cpu.so --wheel-dir dist build/wheel/*.whl

wheel-check: build wheel
	$(BIN)/python -m python_tests.wheel

install-check: build
	$(BIN)/python -m python_tests.install

# The API reference is read from the source, so nothing is compiled. A broken link is an error.
docs: .venv/packages
	NO_MKDOCS_2_WARNING=1 PATH="$(CURDIR)/$(BIN):$$PATH" mkdocs build

lint: .venv/packages
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: .venv/packages
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(NATIVE)

bench: build
	$(BIN)/python -m pytest -q bench --benchmark-quiet --results docs/results -k "$(ONLY)"
	$(BIN)/python -m bench.report

# Installs nothing: it uses the machine's own torch, Triton, transformers and nvcc.
gpu:
	exec $(PYTHON) -m bench.gpu --ends-with-parent $(STAGES) $(if $(RESULTS),--results "$(RESULTS)") $(if $(LIBRARY),--library "$(LIBRARY)")
