PYTHON ?= python3
BIN := .venv/bin
NATIVE := CMakeLists.txt $(shell find csrc -type f)
CMAKE := PATH="$(CURDIR)/$(BIN):$$PATH" cmake
export HF_HUB_DISABLE_TELEMETRY := 1
export PIP_DISABLE_PIP_VERSION_CHECK := 1

.PHONY: demo test test-large test-verl test-kernels test-neon lint format docs bench check-cuda

demo: .venv/built
	$(BIN)/samewise generate google-t5/t5-small --max-tokens 60 \
	  "translate English to German: The ferry leaves at noon." \
	  "translate English to French: Thank you for the coffee." \
	  "translate English to Romanian: The house is wonderful."

test: test-kernels
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadfile

# Adds t5-large, a download of 3 GB.
test-large: .venv/dev
	SAMEWISE_TEST_LARGE=1 $(BIN)/pytest -q tests/real

# verl needs an older transformers, and so an environment of its own.
test-verl:
	$(PYTHON) -m venv build/verl
	build/verl/bin/pip install --quiet torch==2.13.0
	build/verl/bin/pip install --quiet verl==0.9.1 pytest hypothesis -Cbuild-dir=build/verl/native .
	build/verl/bin/pytest -q tests/rollouts/verl/check_plugin.py

test-kernels: .venv/dev
	$(CMAKE) -S . -B build/kernels -G Ninja -DCMAKE_BUILD_TYPE=Release --log-level=WARNING
	$(CMAKE) --build build/kernels
	build/kernels/kernel_tests > build/kernels/digest

# NEON must give the bits that this machine gives.
test-neon: test-kernels
	@command -v aarch64-linux-gnu-g++ && command -v qemu-aarch64 || \
	  { echo "Install Debian's g++-aarch64-linux-gnu and qemu-user first."; exit 1; }
	$(CMAKE) -S . -B build/neon -G Ninja -DCMAKE_BUILD_TYPE=Release --log-level=WARNING -DCMAKE_SYSTEM_NAME=Linux \
	  -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	$(CMAKE) --build build/neon
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/neon/kernel_tests > build/neon/digest
	cmp build/kernels/digest build/neon/digest

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(filter csrc/%,$(NATIVE))

format: .venv/dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(filter csrc/%,$(NATIVE))

docs: .venv/built
	$(BIN)/python docs/write_settings.py > docs/settings.md

bench: .venv/bench
	$(BIN)/python benchmarks/run.py $(WORKLOADS)

check-cuda: .venv/torch
	$(BIN)/python benchmarks/cuda.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/built: EXTRA :=
.venv/dev: EXTRA := [dev]
.venv/bench: EXTRA := [bench]
.venv/torch: EXTRA := [torch]
.venv/built .venv/dev .venv/bench .venv/torch: pyproject.toml $(NATIVE) | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".$(EXTRA)"
	@touch .venv/built $@
