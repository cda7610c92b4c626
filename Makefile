PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
TRITON := .venv/triton
ORT_GPU := .venv/onnxruntime-gpu
QUANTIZERS := .venv/quantizers
MODEL := HuggingFaceTB/SmolVLM-256M-Instruct
BUNDLE := bundles/smolvlm

# Compiling only what is imported is quicker than letting pip compile everything.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo gpu test exhaustive quick lint pytest

demo: $(BUNDLE)/manifest.json
	$(BIN)/mmexport run $(BUNDLE) --image examples/invoice.png --prompt "What is the invoice number?"

# It has an environment of its own, since the GPU's ONNX Runtime conflicts with the tests'.
gpu:
	$(PYTHON) -m benchmarks.gpu.environment build/gpu/venv
	build/gpu/venv/bin/python -m benchmarks.gpu --install $(ARGS)

test:
	$(MAKE) --jobs 2 lint pytest

pytest: $(TRITON)/.installed $(ORT_GPU)/.installed $(QUANTIZERS)/.installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --durations 25

# Every family in every precision, lowering and quantisation, where `test` takes a cover of them.
exhaustive:
	MMEXPORT_TEST_EXHAUSTIVE=1 $(MAKE) test

# The tests that build nothing, once an earlier run has left its bundles in .pytest_cache.
quick: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --quiet -m "not slow and not gpu"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror mmexport/runtime/backends/cpu_kernels/*.[ch]
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BUNDLE)/manifest.json: $(INSTALLED)
	$(BIN)/mmexport build $(MODEL) -o $(BUNDLE)

# torch is held to the version that the tests and benchmarks were run with.
$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]" torch==2.13.0
	touch $@

# A real tritonserver, and the numpy that its Python backend needs.
$(TRITON)/.installed: $(INSTALLED)
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $(TRITON) nvidia-pytriton==0.7.0 numpy==1.26.4
	touch $@

# The real CUDA provider, which the tests run over stand-in CUDA libraries.
$(ORT_GPU)/.installed: $(INSTALLED)
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $(ORT_GPU) onnxruntime-gpu==1.32.0
	touch $@

# The tests use their rounding and packing, which run without the rest of their requirements.
$(QUANTIZERS)/.installed: $(INSTALLED)
	$(BIN)/pip install --quiet --no-compile --no-deps --no-build-isolation --upgrade --target $(QUANTIZERS) autoawq==0.2.9
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $(QUANTIZERS) --only-binary :all: --python-version 3.11 auto-gptq==0.7.1
	touch $@
