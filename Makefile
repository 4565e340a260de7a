PYTHON ?= python3
VENV ?= .venv
# For the demo, in place of its own.
MODEL =
# Further arguments for pytest, such as ARGS="-k cast", or for the demo's `nqk quantize --size`.
ARGS =
# Where the benchmarks' runs, and the snapshot of the last one's code, are saved.
BENCH_FOLDER = build/bench
# For bench-compare: a commit to time in place of the snapshot.
COMMIT =
# For bench-compare: a public function to run at half speed, or "each", to see it fail.
SLOW =
# A llama.cpp checkout with its programs in build/bin. `make llama-cpp` builds the default one.
LLAMA_CPP ?= build/llama.cpp
export LLAMA_CPP

RUN := $(VENV)/bin/python
PYTEST = -m pytest $(PYTEST_OPTIONS)
# Compiling a kernel takes one core, and most of a first run.
WORKERS ?= auto
IN_PARALLEL := -p no:benchmark --numprocesses $(WORKERS) --maxprocesses 4 --dist loadfile
# The markers of the tests that need more than the `test` extra.
NEEDS_MORE := (torch or llama_cpp or patched_libraries or overlays)
QUICK := -m "not slow and not $(NEEDS_MORE)"
INSTALLED := $(VENV)/.installed
HOST_EXTRAS := $(VENV)/.modelopt $(VENV)/overlays/keras-3.15/.done $(VENV)/overlays/numpy-1.26/.done \
	$(VENV)/overlays/readers/.done $(VENV)/overlays/optimum/.done
SANITIZERS := -g -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all

.PHONY: demo test test-slow test-hosts lint llama-cpp
.PHONY: test-sanitized test-oldest test-newest test-wheel test-generic test-avx2 test-bounds test-mutants
.PHONY: test-web test-arm test-next-numba install-test install-lint install-hosts install-oldest install-newest

demo: $(INSTALLED)-demo
	@$(RUN) -m benchmarks.demo "$(MODEL)" $(ARGS)

test: $(INSTALLED)-test
	$(RUN) $(PYTEST) $(IN_PARALLEL) $(QUICK) $(ARGS)

test-slow: $(INSTALLED)-test
	$(RUN) $(PYTEST) -m "slow and not $(NEEDS_MORE)" $(ARGS)

test-hosts: install-hosts llama-cpp
	$(RUN) $(PYTEST) $(IN_PARALLEL) -m "$(NEEDS_MORE)" $(ARGS)

# Python is not built with ASan, so its runtime is preloaded, with the C++ one that it hooks.
# Python never frees some memory, and pytest's usual capture would swallow a fatal report.
test-sanitized: $(INSTALLED)-test
	CC=gcc CFLAGS="$(SANITIZERS)" ASAN_OPTIONS=detect_leaks=0:malloc_context_size=2 UBSAN_OPTIONS=print_stacktrace=1 \
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so.6)" \
	$(RUN) $(PYTEST) --capture=sys $(QUICK) @tests/selections/sanitized.txt $(ARGS)

# The parity tests again, compiled for other CPUs or with bounds checks.
setting-generic := NUMBA_CPU_NAME=generic NUMBA_CPU_FEATURES=
setting-avx2 := NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx2,+f16c,+fma
setting-bounds := NUMBA_BOUNDSCHECK=1
# Each float type compiles its own kernels, so a run leaves out those that it would learn least from.
types-generic := float64 or bfloat16
types-avx2 := float64
types-bounds := float64 or float16
test-generic test-avx2 test-bounds: test-%: $(INSTALLED)-test
	@if [ $* = avx2 ] && ! $(RUN) -c 'from nqk._runtime.target import *; exit(not HAS_AVX2)'; \
	then echo "This CPU has no AVX2, so there is nothing to run."; exit; fi; set -x; \
	NQK_TEST_TARGET=$* $(setting-$*) \
	$(RUN) $(PYTEST) $(IN_PARALLEL) $(QUICK) @tests/selections/parity.txt \
	-k "(not compat or parity) and (test_cast.py or not ($(types-$*)))" $(ARGS)

# The digests of every kernel family, on Arm. Another CPU emulates one, which is slow.
ifneq ($(filter aarch64 arm64,$(shell uname -m)),)
test-arm: ARM_PYTHON := $(RUN)
test-arm: $(INSTALLED)-test
else
test-arm: ARM_PYTHON := build/arm/python
test-arm: build/arm/.installed
endif
test-arm:
	$(ARM_PYTHON) $(PYTEST) $(IN_PARALLEL) --dist worksteal \
	@tests/selections/arm.txt $(ARGS)

test-mutants: $(INSTALLED)-test
	$(RUN) -m tests.mutants $(ARGS)

test-oldest: build/oldest/.installed
	build/oldest/bin/python $(PYTEST) @tests/selections/core.txt $(ARGS)

test-newest: build/newest/.installed
	build/newest/bin/python $(PYTEST) @tests/selections/core.txt $(ARGS)

# Numba's newest release, even if pyproject.toml does not allow it yet. Raise the bound if it passes.
test-next-numba:
	$(PYTHON) -m venv --clear build/next-numba
	build/next-numba/bin/python -m pip install --quiet --editable . cffi hypothesis pytest
	build/next-numba/bin/python -m pip install --quiet --upgrade --no-warn-conflicts numba
	@build/next-numba/bin/python -m pip freeze | grep -E '^(numba|llvmlite)=='
	build/next-numba/bin/python $(PYTEST) @tests/selections/core.txt $(ARGS)
	build/next-numba/bin/python $(PYTEST) -m "not $(NEEDS_MORE)" tests/runtime $(ARGS)

test-wheel: $(INSTALLED)-test
	$(RUN) $(PYTEST) tests/install -k wheel $(ARGS)

# ONNX outputs in onnxruntime-web. It needs Node 20 or later.
test-web: $(INSTALLED)-test build/web/node_modules
	$(RUN) $(PYTEST) tests/web $(ARGS)

build/web/node_modules:
	npm install --silent --prefix $(@D) onnxruntime-web

lint: $(INSTALLED)-lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(VENV)/bin/lint-imports --no-cache
	$(RUN) -m mypy nqk tests/typing_probe.py

BENCH = $(RUN) -m pytest benchmarks/run --quiet --benchmark-quiet --folder=$(BENCH_FOLDER)

.PHONY: bench bench-onnx bench-quick bench-compare bench-shapes bench-publish

bench: $(INSTALLED)-test $(INSTALLED)-hosts llama-cpp
	$(BENCH) --save $(ARGS)

bench-quick: $(INSTALLED)-test $(INSTALLED)-hosts llama-cpp
	$(BENCH) --save --suite=quick $(ARGS)

bench-compare: $(INSTALLED)-test $(INSTALLED)-hosts
	$(BENCH) --compare $(if $(COMMIT),--commit="$(COMMIT)") $(if $(SLOW),--slow=$(SLOW)) $(ARGS)

bench-shapes: $(INSTALLED)-test
	$(BENCH) --suite=shapes $(ARGS)

bench-onnx: $(INSTALLED)-test $(INSTALLED)-hosts
	$(RUN) -m benchmarks.onnx_goals $(ARGS)

bench-publish: $(INSTALLED)-test $(INSTALLED)-hosts
	$(RUN) -m benchmarks.publish $(BENCH_FOLDER)

install-test install-lint: install-%: $(INSTALLED)-%
install-hosts: $(INSTALLED)-test $(INSTALLED)-hosts $(HOST_EXTRAS)
install-oldest install-newest: install-%: build/%/.installed

llama-cpp:
ifeq ($(LLAMA_CPP),build/llama.cpp)
	@PYTHON=$(PYTHON) .ci/build_llama_cpp $(LLAMA_CPP)
endif

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("nqk needs Python 3.11 or later; name one, as in `make PYTHON=python3.12`")'
	$(PYTHON) -m venv $(VENV)

# `nqk compare` needs torch, of which the demo takes the release that the tests use.
$(INSTALLED)-demo: pyproject.toml | $(VENV)/bin/pip
	@echo "Installing nqk, torch and transformers in $(VENV), which takes a minute or more."
	@$(RUN) -m pip install --quiet --no-compile --editable ".[calibrate]" \
	$$(grep -o 'torch==[0-9.]*' pyproject.toml)
	@touch $@

# One stamp for each extra of pyproject.toml.
$(INSTALLED)-%: pyproject.toml | $(VENV)/bin/pip
	$(RUN) -m pip install --quiet --editable ".[$*]"
	@touch $@

# pyproject.toml's lower bounds, as exact versions.
versions-oldest = $(shell sed -nE 's/^ *"(numba|numpy|ml_dtypes)>=([0-9.]+).*/\1==\2/p' pyproject.toml)
build/oldest/.installed build/newest/.installed: build/%/.installed: pyproject.toml
	python="$$($(PYTHON) .ci/find_python.py $*)" && "$$python" -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --no-compile --only-binary :all: --editable . \
	cffi hypothesis pytest $(versions-$*)
	@touch $@

# The releases that the other tests use.
build/arm/.installed: .ci/install_arm_python $(INSTALLED)-test
	PIP="$(RUN) -m pip" .ci/install_arm_python $(@D) hypothesis pytest pytest-xdist \
	$$($(RUN) -m pip freeze | grep -iE '^(numba|numpy|ml.dtypes|gguf)==')
	@touch $@

# ModelOpt's own requirements would bring in gigabytes of CUDA.
$(VENV)/.modelopt: | $(VENV)/bin/pip
	$(RUN) -m pip install --quiet --no-deps "nvidia-modelopt==0.49.*"
	@touch $@

# Older releases, which tests/support/overlays.py puts ahead of the installed ones.
overlay-keras-3.15 := "keras==3.15.*"
overlay-numpy-1.26 := "numpy==1.26.*" "ml_dtypes==0.5.*"
overlay-optimum := "optimum==2.3.*" "optimum-onnx==0.1.*" "transformers==4.57.*" \
	"huggingface_hub==0.36.*" "tokenizers==0.22.*"
# Peers of which the tests load only Python files, so one platform's wheels serve.
overlay-readers := --only-binary :all: --python-version 3.11 --platform manylinux2014_x86_64 \
	--platform manylinux_2_28_x86_64 "auto-gptq==0.7.1" "torchao==0.18.*"
$(VENV)/overlays/%/.done: | $(VENV)/bin/pip
	$(RUN) -m pip install --quiet --no-deps --upgrade --target $(@D) $(overlay-$*)
	@touch $@
