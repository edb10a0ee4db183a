# make demo, make test and make bench each set up what they need, in .venv and build.

PYTHON ?= python3
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
# Older makes look a simple command up in the PATH that they were started with.
SHELL := /usr/bin/env bash
export CTEST_PARALLEL_LEVEL ?= $(shell getconf _NPROCESSORS_ONLN)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(CTEST_PARALLEL_LEVEL)
export CTEST_OUTPUT_ON_FAILURE := 1
# Packages are installed without bytecode, and each process would compile PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE
SOURCES = $(shell git ls-files --cached --others --exclude-standard '*.cpp' '*.cu' '*.h')
# The kernels take minutes to compile, so only the tests build them where there is no GPU.
CUDA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo AUTO || echo OFF)
HAS_NVCC = $(or $(filter true,$(CI)),$(shell command -v nvcc))
WITH_PYTHON = -DSOFTLANE_BUILD_PYTHON=ON -DPython_EXECUTABLE="$(CURDIR)/$(VENV)/bin/python"
CONFIGURE = cmake --preset release --log-level=WARNING $(WITH_PYTHON) -DSOFTLANE_CUDA=$(CUDA)
# Side by side, where spinning threads would hold each other up.
PYTEST = OMP_WAIT_POLICY=passive pytest --numprocesses=2

.NOTPARALLEL:
.PHONY: demo test bench dist build format clean lint test-cpp test-python test-cuda test-sanitize test-neon \
	test-threads test-package configure-tests

demo: build $(VENV)/.has-demo
	python examples/digits.py
	python examples/beside_scipy.py

# Makes two lists of targets side by side, so that each uses the time that the other leaves.
beside = +$(MAKE) $(1) & $(MAKE) $(2); status=$$?; wait $$! && exit $$status

test: $(VENV)/.has-build
	$(call beside,$(VENV)/.has-test test-threads test-neon,test-cpp)
	$(call beside,--assume-old=configure-tests lint test-sanitize,test-python test-cuda test-package)
	@echo "All checks passed."

# Flags go in ARGS: make bench ARGS="--quick"
bench: build $(VENV)/.has-bench
	ONEDNN_LIBRARY="$${ONEDNN_LIBRARY:-$$(scripts/find-onednn)}" \
	TORCHINDUCTOR_CACHE_DIR="$(CURDIR)/build/inductor" python -m benchmarks $(ARGS)
	$(if $(ARGS),,for part in drop_in tensors heads in_onnxruntime; do python -m benchmarks.$$part || exit; done)

# An sdist, and from that a manylinux wheel for this machine's C library or a later one.
dist: $(VENV)/.has-dist
	@scripts/need compiler
	rm -rf dist
	python -m build
	auditwheel repair --wheel-dir dist dist/*-linux_*.whl
	rm dist/*-linux_*.whl

# Builds the library, and makes `import softlane` work in .venv.
build: $(VENV)/.has-build
	@scripts/need compiler
	$(CONFIGURE)
	cmake --build build/release --target _native softlane_onnxruntime
	cmake --install build/release --component python --prefix python

lint test-cpp test-python test-cuda test-package: CUDA = $(if $(HAS_NVCC),ON,OFF)

configure-tests: $(VENV)/.has-build
	@scripts/need compiler gtest simde openblas $(if $(HAS_NVCC),nvcc boost-context)
	$(CONFIGURE) -DSOFTLANE_BUILD_TESTS=ON -DSOFTLANE_WERROR=ON

lint: configure-tests $(VENV)/.has-test
	@scripts/need clang-format aarch64
	@clang-format --dry-run -Werror $(SOURCES)
	ruff format --check
	ruff check
	mypy
	tidy=$$(scripts/find-clang-tidy) && python scripts/tidy.py "$$tidy" build/release

format: $(VENV)/.has-test
	@clang-format -i $(SOURCES)
	ruff format

test-cpp: configure-tests
	cmake --build build/release
	ctest --test-dir build/release

test-python: build $(VENV)/.has-test
	$(PYTEST) tests/python tests/tensor tests/pytorch tests/onnx

# What test-cpp leaves of the CUDA back end: its machine code, and its way to Python. A long
# training run is slow on the test runtime, so the one with autocast stands for both.
test-cuda: configure-tests build $(VENV)/.has-test
ifneq ($(HAS_NVCC),)
	cmake --build build/release --target native_on_test_runtime
	export PATH="$$PATH:$$(scripts/find-cuobjdump)"; \
		pytest tests/cuda && python scripts/check_sass.py build/release
	$(PYTEST) tests/gpu tests/tensor --test-runtime=build/release/tests/cuda/native_on_test_runtime.so \
		-k "not (learns_the_digits and float32)"
else
	@echo "Skipped the CUDA back end, as nvcc is not on the PATH."
endif

# The kernels are one source, so the best instruction set that this CPU has stands for all.
test-sanitize: $(VENV)/.has-build $(VENV)/.has-test
	@scripts/need compiler gtest openblas
	cmake --preset sanitize --log-level=WARNING $(WITH_PYTHON) \
		-DSOFTLANE_ISAS=$$(grep -qw avx512bw /proc/cpuinfo && echo avx512 || echo avx2)
	cmake --build build/sanitize
	ctest --test-dir build/sanitize
	scripts/stage-python build/sanitize
	PYTHONPATH=build/sanitize/python ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) libstdc++.so.6" \
		pytest -p no:cacheprovider tests/python/test_front_ends.py

# Some versions of Linux lay memory out more randomly than ThreadSanitizer can take.
test-threads: $(VENV)/.has-build
	@scripts/need compiler
	cmake --preset threads --log-level=WARNING
	cmake --build build/threads --target check_contract
	setarch -R build/threads/tests/cpp/support/check_contract RandomCases \
		OutputIsTheInput/{softmax,softmax_backward,dense_loss}_float32 WithMasks/softmax_float32 \
		{EveryPlanAndForm,TrainingOps,WithExtras}/index_loss_float32

test-neon: $(VENV)/.has-build
	@scripts/need aarch64
	cmake --preset aarch64 --log-level=WARNING
	cmake --build build/aarch64
	ctest --test-dir build/aarch64

test-package: configure-tests $(VENV)/.has-test
	cmake --build build/release
	pytest tests/package

clean:
	rm -rf build dist .venv python/softlane/*.so

$(VENV)/bin/python:
	@PYTHON="$(PYTHON)" scripts/need python
	$(PYTHON) -m venv "$(VENV)"
	python -m pip install --quiet "pip>=25.1"
	echo "$(CURDIR)/python" > "$$(python -c 'import site; print(site.getsitepackages()[0])')/softlane.pth"

# Installs a dependency group of pyproject.toml.
$(VENV)/.has-%: pyproject.toml | $(VENV)/bin/python
	python -m pip install --quiet --no-compile --group $*
	touch "$@"
