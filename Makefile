PYTHON ?= python3
BIN := .venv/bin
NATIVE := CMakeLists.txt $(shell find csrc -type f)
INSTALL ?= $(BIN)/pip install --quiet
KERNEL_TESTS := build/native/kernel_tests
CMAKE := PATH="$(CURDIR)/$(BIN):$$PATH" cmake
export HF_HUB_DISABLE_TELEMETRY := 1
export PIP_DISABLE_PIP_VERSION_CHECK := 1
# The tests start a hundred processes, which should not each compile the same modules.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-thorough test-large test-verl test-llama-cpp test-kernels test-neon test-sanitizers fuzz soak lint format docs bench check-cuda

demo: .venv/built
	$(BIN)/samewise generate google-t5/t5-small --max-tokens 60 \
	  "translate English to German: The ferry leaves at noon." \
	  "translate English to French: Thank you for the coffee." \
	  "translate English to Romanian: The house is wonderful."

test: test-kernels .venv/dev .venv/transformers4
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadfile

# With all the repetitions and the slow tests, which `make test` leaves out.
test-thorough: test-kernels .venv/dev .venv/transformers4
	SAMEWISE_TEST_EFFORT=2 OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadfile

# Adds t5-large, a download of 3 GB.
test-large: .venv/dev
	SAMEWISE_TEST_LARGE=1 $(BIN)/pytest -q tests/real tests/tools/test_chat_replies.py

# verl needs an older transformers, and so an environment of its own.
test-verl:
	$(PYTHON) -m venv build/verl
	build/verl/bin/pip install --quiet torch==2.13.0
	build/verl/bin/pip install --quiet verl==0.9.1 pytest hypothesis -Cbuild-dir=build/verl/native .
	build/verl/bin/pytest -q tests/rollouts/verl/check_plugin.py

# LLAMA_CPP is its source folder, with llama-quantize and llama-gguf-split in build/bin.
test-llama-cpp: .venv/dev
	LLAMA_CPP=$(LLAMA_CPP) $(BIN)/pytest -q tests/quantized/llama_cpp/check_files.py

test-kernels: .venv/built
	$(KERNEL_TESTS) > build/native/digest

# NEON must give the bits that this machine gives.
test-neon: test-kernels .venv/dev
	@command -v aarch64-linux-gnu-g++ && command -v qemu-aarch64 || \
	  { echo "Install Debian's g++-aarch64-linux-gnu and qemu-user first."; exit 1; }
	$(CMAKE) -S . -B build/neon -G Ninja -DCMAKE_BUILD_TYPE=Release --log-level=WARNING -DCMAKE_SYSTEM_NAME=Linux \
	  -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	$(CMAKE) --build build/neon
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/neon/kernel_tests > build/neon/digest
	cmp build/native/digest build/neon/digest

# With GCC on Linux. The thread sanitizer cannot follow a fork, nor start in every layout of the address space.
# The long property tests run on a few families only, since sanitizers make them many times slower.
SANITIZED := tests/backends/test_cpu.py tests/rollouts/test_updates.py tests/test_llm.py tests/decoding/test_logprobs.py tests/engine
SANITIZED += tests/quantized/test_gguf_weights.py tests/quantized/test_safetensors.py
TOO_SLOW := test_same_bits and not ([t5- or [llama- or [gpt2])
test-sanitizers: sanitize-address sanitize-thread
sanitize-address: FLAGS := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
sanitize-address: RUNTIME := libasan.so
# Not for threads: its plans write one page twice, which the engine's never do.
sanitize-address: SANITIZED += tests/fuzz/test_bindings.py
sanitize-thread: FLAGS := -fsanitize=thread -Wno-tsan
sanitize-thread: RUNTIME := libtsan.so
sanitize-%: .venv/dev
	for module in OFF ON; do \
	  $(CMAKE) -S . -B build/$* -G Ninja --log-level=WARNING -DCMAKE_CXX_FLAGS="-O1 -g1 $(FLAGS)" -DSKBUILD=$$module \
	    -DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python -Dnanobind_DIR=$$($(BIN)/python -m nanobind --cmake_dir) && \
	  $(CMAKE) --build build/$* || exit 1; done
	TSAN_OPTIONS=halt_on_error=1 setarch -R build/$*/kernel_tests > /dev/null
	setarch -R env ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
	  TSAN_OPTIONS=suppressions=$(CURDIR)/tests/support/races.supp \
	  LD_PRELOAD="$$($(CXX) -print-file-name=$(RUNTIME)) $$($(CXX) -print-file-name=libstdc++.so)" \
	  SAMEWISE_TEST_NATIVE=build/$* OMP_NUM_THREADS=1 $(BIN)/python -m pytest -qx --capture=sys \
	  -p tests.support.sanitized $(SANITIZED) \
	  -k "not (fork or memory_back or real_model or torch or transformers or ($(TOO_SLOW)))"

# `make test` fuzzes more briefly.
fuzz: .venv/dev
	SAMEWISE_TEST_EFFORT=20 $(BIN)/pytest -q --numprocesses 2 tests/fuzz

soak: .venv/dev
	SAMEWISE_TEST_EFFORT=5 $(BIN)/pytest -qs tests/server/test_soak.py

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

check-cuda: .venv/dev
	$(BIN)/python benchmarks/check_cuda.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

# One build gives the module and the kernel tests.
.venv/built: pyproject.toml $(NATIVE) $(KERNEL_TESTS) | $(BIN)/python
	$(INSTALL) --editable . -Cbuild-dir=build/native -Ccmake.define.SAMEWISE_KERNEL_TESTS=ON
	@touch $@

# The reference for diverse beams: the last release that has their code, which 4.57 fetches from the hub.
.venv/transformers4: | .venv/dev
	$(INSTALL) --no-deps --target $@ transformers==4.56.2 "huggingface_hub<1" "tokenizers<0.23"

# If it is missing, as after deleting build/, the rule above runs again.
$(KERNEL_TESTS): ;

# An extra's libraries alone, since installing the extra itself would build again.
.venv/dev .venv/bench: pyproject.toml | .venv/built
	$(BIN)/python -c "import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
	  print(*project['optional-dependencies']['$(@F)'], *project['dependencies'], sep='\n')" > $@.txt
	$(INSTALL) --requirement $@.txt
	@touch $@
