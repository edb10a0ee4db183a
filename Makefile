# make demo, make quick, make test and make bench each set up what they need, in .venv and build.

PYTHON ?= python3
VENV := .venv
# What scripts/get_tools.py installs without privileges.
TOOLS := $(CURDIR)/build/tools
export PATH := $(CURDIR)/$(VENV)/bin:$(TOOLS)/bin:$(PATH)
export LD_LIBRARY_PATH := $(if $(LD_LIBRARY_PATH),$(LD_LIBRARY_PATH):)$(TOOLS)/lib
export CMAKE_PREFIX_PATH := $(CMAKE_PREFIX_PATH):$(TOOLS)/gtest:$(TOOLS)/simde:$(TOOLS)/boost-context
GET_TOOLS = $(PYTHON) scripts/get_tools.py
# Older makes look a simple command up in the PATH that they were started with.
SHELL := /usr/bin/env bash
export CTEST_PARALLEL_LEVEL ?= $(shell getconf _NPROCESSORS_ONLN)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(CTEST_PARALLEL_LEVEL)
export CTEST_OUTPUT_ON_FAILURE := 1
# Packages are installed without bytecode, and each process would compile PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE
SOURCES = $(shell git ls-files --cached --others --exclude-standard '*.c' '*.cpp' '*.cu' '*.h')
# The kernels take minutes to compile, so only the tests build them where there is no GPU.
CUDA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo AUTO || echo OFF)
IN_CI = $(filter true,$(CI))
BEST_ISA = $(shell grep -qw avx512bw /proc/cpuinfo && echo avx512 || { grep -qw avx2 /proc/cpuinfo && echo avx2; } || echo portable)
WITH_PYTHON = -DSOFTLANE_BUILD_PYTHON=ON -DPython_EXECUTABLE="$(CURDIR)/$(VENV)/bin/python"
CONFIGURE = cmake --preset release --log-level=WARNING $(WITH_PYTHON) -DSOFTLANE_CUDA=$(CUDA)
# Side by side, where spinning threads would hold each other up.
PYTEST = OMP_WAIT_POLICY=passive pytest --numprocesses=2
PYTHON_TESTS = tests/python tests/tensor tests/pytorch tests/onnx tests/stored

# The tools that each stage of the tests cannot do without, beside Python and a compiler.
STAGES = lint test-cpp test-python test-cuda test-sanitize test-threads test-neon test-windows \
	test-macos test-package
NEEDS_test-sanitize = gtest openblas $(if $(filter x86_64,$(shell uname -m)),simde)
NEEDS_test-cpp = $(NEEDS_test-sanitize)
NEEDS_test-cuda = $(NEEDS_test-cpp) nvcc boost-context cuobjdump
NEEDS_test-neon = aarch64 qemu
NEEDS_test-windows = wine
NEEDS_test-package = $(NEEDS_test-cpp) pkg-config
NEEDS_lint = $(NEEDS_test-cpp) clang-format clang-tidy
NEEDS = $(sort $(foreach stage,$(STAGES),$(NEEDS_$(stage))) onnxruntime)
# Tools that only some of a stage's checks need. In CI nothing is optional.
OPTIONAL = $(if $(IN_CI),,--optional)
# The tools that could not be had. `make test` passes them on to its stages.
MISSING =
LEFT_OUT = $(foreach stage,$(STAGES),$(if $(filter $(MISSING),$(NEEDS_$(stage))),$(stage)))
HAS_NVCC = $(or $(IN_CI),$(if $(filter nvcc boost-context,$(MISSING)),,$(shell command -v nvcc)))

.NOTPARALLEL:
.PHONY: demo quick test stages bench bench-products dist build format clean configure-tests $(STAGES)

demo: build $(VENV)/.has-demo
	python examples/digits.py
	python examples/beside_scipy.py

# Makes two lists of targets side by side, so that each uses the time that the other leaves.
beside = +$(MAKE) $(filter-out $(LEFT_OUT),$(1)) & $(MAKE) $(filter-out $(LEFT_OUT),$(2)); \
	status=$$?; wait $$! && exit $$status

test:
	+@missing=$$($(GET_TOOLS) python compiler $(OPTIONAL) $(NEEDS)) && \
		$(MAKE) --no-print-directory stages MISSING="$$missing"

stages: $(VENV)/.has-build $(VENV)/.has-cross
	$(call beside,$(VENV)/.has-test test-threads test-neon,$(VENV)/.has-build test-cpp)
	$(call beside,--assume-old=configure-tests $(VENV)/.has-build lint test-sanitize test-windows,test-python test-cuda test-package test-macos)
ifeq ($(MISSING),)
	@echo "All checks passed."
else
	@echo "The checks that could run have passed. Stages left out: $(or $(strip $(LEFT_OUT)),none)."
	@$(GET_TOOLS) --advise $(MISSING)
endif

# The short loop: one instruction set, no CUDA, and the linters on what differs from BASE.
BASE ?= HEAD
changed = $(shell git diff --name-only --diff-filter=d $(BASE) -- $(1); git ls-files --others --exclude-standard $(1))
quick: CHANGED_CPP = $(call changed,'*.cpp' '*.cu' '*.h')
quick: CHANGED_PYTHON = $(call changed,'*.py' '*.pyi')
quick: $(VENV)/.has-build $(VENV)/.has-test
	@$(GET_TOOLS) compiler $(if $(CHANGED_CPP),clang-format clang-tidy)
	cmake --preset quick --log-level=WARNING $(WITH_PYTHON) -DSOFTLANE_ISAS=$(BEST_ISA) \
		-DCMAKE_CXX_COMPILER_LAUNCHER="$$(command -v ccache)"
	$(if $(CHANGED_PYTHON),ruff format --check $(CHANGED_PYTHON) && ruff check $(CHANGED_PYTHON) && mypy)
	$(if $(CHANGED_CPP),clang-format --dry-run -Werror $(CHANGED_CPP))
	$(if $(CHANGED_CPP),python scripts/tidy.py build/quick $(CHANGED_CPP))
	cmake --build build/quick --target _native softlane_onnxruntime check_contract
	build/quick/tests/cpp/support/check_contract RandomCases SpecialValues
	scripts/stage-python build/quick
	PYTHONPATH="$(CURDIR)/build/quick/python" $(PYTEST) -m "not slow" $(PYTHON_TESTS)

# Flags go in ARGS: make bench ARGS="--quick". The commit AGAINST is built, and timed too.
AGAINST ?= f0070d7
bench: build $(VENV)/.has-bench
	SOFTLANE_OTHER_COMMIT="$(if $(AGAINST),$$(python scripts/other_commit.py build $(AGAINST)))" \
	ONEDNN_LIBRARY="$${ONEDNN_LIBRARY:-$$(scripts/find-onednn)}" \
	TORCHINDUCTOR_CACHE_DIR="$(CURDIR)/build/inductor" python -m benchmarks $(ARGS)
	$(if $(ARGS),,export LLAMA_LIBRARY="$${LLAMA_LIBRARY:-$$(scripts/find-llama)}"; \
		for part in drop_in tensors heads head_sizes deferred sampling decoding distillation beside_scipy in_onnxruntime jobs; do \
			python -m benchmarks.$$part || exit; done)
	$(if $(ARGS),,$(MAKE) bench-products)

bench-products: ISA = $$(python -c 'import softlane._native as n; print(n.isa())')
bench-products: build
	cmake --build build/release --target time_products_$(ISA)
	build/release/benchmarks/time_products_$(ISA) 2048 576 49152
	build/release/benchmarks/time_products_$(ISA) 512 2048 128256

# An sdist, and from that a manylinux wheel for this machine's C library or a later one.
dist: $(VENV)/.has-dist
	@$(GET_TOOLS) compiler
	rm -rf dist
	python -m build
	auditwheel repair --wheel-dir dist dist/*-linux_*.whl
	rm dist/*-linux_*.whl

# Builds the library, and makes `import softlane` work in .venv.
build: $(VENV)/.has-build
	@$(GET_TOOLS) compiler
	$(CONFIGURE)
	cmake --build build/release --target _native softlane_onnxruntime
	cmake --install build/release --component python --prefix python

lint test-cpp test-python test-cuda test-package: CUDA = $(if $(HAS_NVCC),ON,OFF)

configure-tests: $(VENV)/.has-build
	@$(GET_TOOLS) compiler $(NEEDS_test-cpp) $(if $(HAS_NVCC),nvcc boost-context)
	$(CONFIGURE) -DSOFTLANE_BUILD_TESTS=ON -DSOFTLANE_WERROR=ON

lint: configure-tests $(VENV)/.has-test
	@$(GET_TOOLS) $(NEEDS_lint) $(OPTIONAL) aarch64 actionlint >/dev/null
	if command -v actionlint >/dev/null; then actionlint; fi
	@clang-format --dry-run -Werror $(SOURCES)
	ruff format --check
	ruff check
	mypy
	python scripts/tidy.py build/release

format: $(VENV)/.has-test
	@$(GET_TOOLS) clang-format
	@clang-format -i $(SOURCES)
	ruff format

test-cpp: configure-tests
	cmake --build build/release
	ctest --test-dir build/release

test-python: build $(VENV)/.has-test
	@$(GET_TOOLS) $(OPTIONAL) onnxruntime >/dev/null
	$(PYTEST) $(PYTHON_TESTS)

# What test-cpp leaves of the CUDA back end: its machine code, and its way to Python. A long
# training run is slow on the test runtime, so the one with autocast stands for both.
test-cuda: configure-tests build $(VENV)/.has-test
ifneq ($(HAS_NVCC),)
	@$(GET_TOOLS) $(NEEDS_test-cuda)
	cmake --build build/release --target native_on_test_runtime
	pytest tests/cuda
	python scripts/check_sass.py build/release
	$(PYTEST) tests/gpu tests/tensor --test-runtime=build/release/tests/cuda/native_on_test_runtime.so \
		-k "not (learns_the_digits and float32)"
else
	@echo "Skipped the CUDA back end, as nvcc is not on the PATH."
endif

# The kernels are one source, so the best instruction set that this CPU has stands for all.
test-sanitize: $(VENV)/.has-build $(VENV)/.has-test
	@$(GET_TOOLS) compiler $(NEEDS_test-sanitize)
	cmake --preset sanitize --log-level=WARNING $(WITH_PYTHON) -DSOFTLANE_ISAS=$(BEST_ISA)
	cmake --build build/sanitize
	ctest --test-dir build/sanitize
	scripts/stage-python build/sanitize
	PYTHONPATH=build/sanitize/python ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) libstdc++.so.6" \
		pytest -p no:cacheprovider tests/python/test_front_ends.py

# Some versions of Linux lay memory out more randomly than ThreadSanitizer can take.
test-threads: $(VENV)/.has-build
	@$(GET_TOOLS) compiler
	cmake --preset threads --log-level=WARNING
	cmake --build build/threads --target check_contract check_threads
	setarch -R build/threads/tests/cpp/support/check_threads
	setarch -R build/threads/tests/cpp/support/check_contract RandomCases \
		OutputIsTheInput/{softmax,softmax_backward,dense_loss}_float32 WithMasks/softmax_float32 \
		OnEveryPlan/{softmax,softmax_backward,index_loss}_float32 \
		{EveryPlanAndForm,TrainingOps,WithExtras}/index_loss_float32 Remainder/softmax_bfloat16

test-neon: $(VENV)/.has-build
	@$(GET_TOOLS) $(NEEDS_test-neon)
	cmake --preset aarch64 --log-level=WARNING
	cmake --build build/aarch64
	ctest --test-dir build/aarch64

# Wine's folder has a link to /, so it stays out of the tree that an sdist is made from.
test-windows: export WINEDEBUG = -all
test-windows: $(VENV)/.has-build $(VENV)/.has-cross
	@$(GET_TOOLS) $(NEEDS_test-windows)
	cmake --preset windows --log-level=WARNING
	cmake --build build/windows
	export WINEPREFIX="$$(mktemp -d)"; trap 'rm -rf "$$WINEPREFIX"' EXIT; cd build/windows/tests/cpp/support && \
		wine check_threads.exe && wine check_contract.exe

# The Python module is compiled against this machine's headers.
test-macos: $(VENV)/.has-build $(VENV)/.has-cross
	cmake --preset macos --log-level=WARNING $(WITH_PYTHON)
	cmake --build build/macos

test-package: configure-tests $(VENV)/.has-test
	@$(GET_TOOLS) pkg-config $(OPTIONAL) qemu >/dev/null
	cmake --build build/release
	pytest tests/package

clean:
	rm -rf build dist .venv python/softlane/*.so

$(VENV)/bin/python:
	@$(GET_TOOLS) python
	$(PYTHON) -m venv "$(VENV)"
	python -m pip install --quiet "pip>=25.1"
	echo "$(CURDIR)/python" > "$$(python -c 'import site; print(site.getsitepackages()[0])')/softlane.pth"

# Installs a dependency group of pyproject.toml.
$(VENV)/.has-%: pyproject.toml | $(VENV)/bin/python
	python -m pip install --quiet --no-compile --group $*
	touch "$@"
