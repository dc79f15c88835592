# Every target but gpu-check sets up .venv itself; it needs only Python, make and a C++ compiler.
PYTHON ?= python3
BIN := .venv/bin
CXX_FILES = $(shell find csrc tests/cuda/shim tests/install -name '*.h' -o -name '*.cpp' -o -name '*.cu')

.PHONY: demo doctor test test-slow wheel test-wheel test-install stress lint format docs bench bench-lm accuracy roofline gpu-check gpu-report build build-cpu emulator clean

demo: build-cpu
	$(BIN)/python -m uqkernels demo

doctor: build
	$(BIN)/python -m uqkernels doctor

# One thread for each worker, since the workers already fill the cores.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --dist worksteal
test: build emulator
	$(PYTEST) -m "not slow" $(ARGS)

# The GPU kernels' machine code, sanitizers, Triton's error bounds, `make gpu-check` under emulation, and ONNX.
test-slow: build emulator
	$(PYTEST) -m slow $(ARGS)

# Manylinux wheels in dist/, for each supported Python that is installed. They reuse the kernels of `make build`.
# With micromamba they need only glibc 2.28, as torch's do; without it, this machine's.
TOOLCHAIN := $(shell [ "$$(uname -m)" = x86_64 ] && command -v micromamba >/dev/null && echo build/glibc-2.28)
wheel: .venv/has-wheel $(TOOLCHAIN)
	$(BIN)/python -m tools.wheel $(TOOLCHAIN:%=--toolchain %) $(if $(PYTHONS),--python $(PYTHONS))

# From GCC 11 on, the C++ headers need a newer libstdc++ than manylinux_2_28 allows.
# The specs file would write this folder's path into the extensions.
build/glibc-2.28:
	micromamba create -q -y -p $(CURDIR)/$@ -c conda-forge 'gxx_impl_linux-64=10' 'sysroot_linux-64=2.28'
	rm $@/lib/gcc/*/*/specs

# Installs each wheel where there is no compiler, and runs the doctor and the demo.
test-wheel: wheel
	$(BIN)/python -m pytest -v -rs --confcutdir tests/install tests/install/test_wheels.py -k "not op_tests" $(ARGS)

# Slow: that, and every other way to install, each in an environment of its own.
test-install: wheel
	$(BIN)/python -m pytest -v -rs --confcutdir tests/install tests/install $(ARGS)

# Slow: an hour of the property tests, the CPU kernels under sanitizers, and 100,000 steps.
stress: build .venv/has-test
	$(BIN)/python -m tools.stress $(ARGS)
	$(BIN)/python -m tools.stress --sanitize
	$(BIN)/python -m tools.soak

lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: .venv/has-lint
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

# The manual, into build/site/. A dead link or anchor fails it.
docs: .venv/has-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

bench: build-cpu .venv/has-bench bench-lm
	$(BIN)/python -m bench.run --out bench/results/cpu.json
	$(BIN)/python -m bench.report bench/results/cpu.json --page docs/benchmarks.md
	$(BIN)/python -m bench.streaming --page docs/ensembles.md
	$(BIN)/python -m bench.sharded --out bench/results/sharded.json --page docs/distributed.md

# Losses from hidden states, beside TRL and Liger. An interrupted run continues.
bench-lm: build-cpu .venv/has-bench-lm
	$(BIN)/python -m bench.lm --out bench/results/lm.json --page docs/language_models.md
	$(BIN)/python -m bench.lm_plot bench/results/lm.json

accuracy: build-cpu
	$(BIN)/python -m bench.accuracy --plot bench/results/accuracy.png --page docs/accuracy.md

roofline: build
	$(BIN)/python -m bench.roofline --out bench/results/roofline.json --page docs/internals/cuda.md

# Installs nothing: it uses the torch, pytest and hypothesis of $(PYTHON).
gpu-check:
	$(PYTHON) -m tools.gpu_check $(ARGS)

GPU_RESULTS ?= build/gpu-check/results.tar.gz
gpu-report: .venv/has-demo
	$(BIN)/python -m bench.gpu.report $(GPU_RESULTS) --page docs/gpu.md

build-cpu: .venv/has-demo
	UQKERNELS_CUDA=0 $(BIN)/python setup.py -q build_ext --inplace

build: .venv/has-demo
	$(BIN)/python setup.py -q build_ext --inplace

# The CUDA kernels, compiled for the host.
emulator: .venv/has-test
	$(BIN)/python -m tests.cuda.emulator

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Installs one extra. The install itself compiles nothing; the build targets do, incrementally.
.venv/has-%: pyproject.toml | $(BIN)/python
	CXX= UQKERNELS_STRICT_BUILD=0 $(BIN)/python -m pip install -q -e ".[build,$*]"
	touch $@

clean:
	rm -rf build dist uqkernels/*.so
