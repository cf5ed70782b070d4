# Each target sets up what it needs, in .venv.

PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN = $(VENV)/bin
export ORT_DISABLE_TELEMETRY = 1
# Most installed modules are never imported. The others keep their bytecode from the first import.
INSTALL = $(BIN)/pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test test-slow gpu gpu-simulated webgpu other-machines lint style layers snapshots sweep outside fuzz oldest newest

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) $(TORCH)
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(INSTALL) --editable '.[dev,onnx,optimum,plot,serve]'
	touch $@

# Ask about the beginning of a text of about five times the budget.
demo: $(VENV)/.base
	$(BIN)/sh-compile generate HuggingFaceTB/SmolLM2-135M-Instruct --budget 320 --chat \
		--prompt-file examples/story.txt --prompt "What was the brown dog afraid of?" \
		--max-new-tokens 40 < /dev/null

# Triton lies apart, so that only the tests of its kernels find it. It exists only for Linux.
build/triton/.done: $(VENV)/.dev
	mkdir -p $(@D)
	$(INSTALL) --no-deps --upgrade --target $(@D) 'triton; sys_platform == "linux"'
	touch $@

test: $(VENV)/.dev build/triton/.done
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadfile --no-loadscope-reorder $(TESTS)

# A verdict in under a minute: the lint without mypy, the request loop on the fake runner, a model
# through every pass and both back ends, and the stored formats.
QUICK = $(addprefix tests/,generation/test_scheduler.py generation/test_sampler.py \
	runtime/test_engine.py runtime/test_schedule.py server/test_input_processor.py \
	passes/test_snapshots.py::test_snapshot layout/test_stored.py) \
	'tests/test_zoo.py::test_works[bloom]'
quick: style
	$(BIN)/pytest --quiet -k 'not inductor and not flipped_bit' $(QUICK)

test-slow: $(VENV)/.dev
	$(BIN)/pytest --quiet -m slow

# In the environment at hand, which must have a CUDA build of torch. Nothing is downloaded.
RESULTS ?= build/gpu
gpu:
	$(PYTHON) -m tests.gpu.hardware --output $(RESULTS)

# The stand-in needs a CPU build of torch, which is installed apart if ours has CUDA.
build/standin/.done: $(VENV)/.dev
	mkdir -p $(@D)
	$(BIN)/python -c "import torch; exit(torch.backends.cuda.is_built())" || $(INSTALL) --no-deps \
		--upgrade --target $(@D) --index-url https://download.pytorch.org/whl/cpu $(TORCH)
	touch $@

# Every GPU test on the stand-in, some again in Triton's interpreter, and the kernels' builds.
STANDIN = PYTHONPATH=build/standin:build/triton $(BIN)/python -m tests.gpu.standin
gpu-simulated: build/standin/.done build/triton/.done
	$(STANDIN) -m pytest --quiet -m gpu tests/gpu
	$(STANDIN) --triton -m pytest --quiet -m interpreted tests/gpu
	$(BIN)/pytest --quiet -m slow tests/kernels/test_triton.py

# Exports on ONNX Runtime's WebGPU provider, with Mesa's software adapter. It needs micromamba.
build/webgpu/.done: $(VENV)/.dev
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --channel conda-forge \
		'mesa-lavapipe>=26' libvulkan-loader
	$(INSTALL) --no-deps --upgrade --target $(@D)/python onnxruntime-ep-webgpu
	touch $@

webgpu: build/webgpu/.done
	PYTHONPATH=build/webgpu/python LD_LIBRARY_PATH=build/webgpu/lib \
		VK_ICD_FILENAMES=$$(ls $(abspath build/webgpu)/share/vulkan/icd.d/lvp_icd.*.json) \
		ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER=1 \
		$(BIN)/pytest --quiet -m slow tests/backends/onnx/test_webgpu.py

# The C++ kernels as Clang builds them, and as built for ARM under qemu. For x86-64 Linux.
other-machines: $(VENV)/.dev
	@for program in clang++ aarch64-linux-gnu-g++ qemu-aarch64; do command -v $$program > /dev/null \
		|| { echo "$$program is missing: apt install clang g++-aarch64-linux-gnu qemu-user"; exit 1; }; done
	$(BIN)/pytest --quiet tests/kernels/other_machines.py

lint: style
	$(BIN)/mypy

style: layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# In a checkout, sh_compile/passes only points to passes/, so the imports are checked on a copy.
layers: $(VENV)/.dev
	rm -rf build/layers && mkdir -p build/layers && cp -R sh_compile tests/cycles.py build/layers
	cp -R passes/. build/layers/sh_compile/passes
	cd build/layers && $(abspath $(BIN))/lint-imports --no-cache ../../pyproject.toml

# Renew the graphs in tests/passes/snapshots.
snapshots: $(VENV)/.dev
	$(BIN)/pytest --quiet tests/passes/test_snapshots.py --renew

# Try every model type, and renew the tables in docs/models.md and docs/inputs.md.
sweep: $(VENV)/.dev
	$(BIN)/python -m tests.sweep
	$(BIN)/python -m tests.sweep_inputs

# Public packages' decoders. Only they are installed, apart: their dependencies conflict.
OUTSIDE = x-transformers==2.35.29 litgpt==0.5.13 torchtune==0.6.1 ai2-olmo==0.6.0 \
	llms-from-scratch==1.0.19 einx frozendict loguru torch-einops-utils
outside: $(VENV)/.dev
	$(INSTALL) --no-deps --upgrade --target build/outside $(OUTSIDE)
	PYTHONPATH=build/outside $(BIN)/python -m tests.outside

# Random decoders against their originals, and random damage to stored files.
fuzz: $(VENV)/.dev
	$(BIN)/python -m tests.fuzz decoders --count 2000
	$(BIN)/python -m tests.fuzz files --count 1000

# Run the core tests on the oldest torch and transformers that pyproject.toml allows, and on the
# newest that install. Snapshots are left out: they hold what the pinned torch traces.
CORE = $(addprefix tests/,test_plain_modules.py passes policies runtime layout integrations \
	backends/torch) --ignore tests/passes/test_snapshots.py
oldest:
	$(MAKE) test VENV=.venv-oldest TORCH='torch==2.11.0 transformers==5.17.0' TESTS='$(CORE)'

newest:
	rm -f .venv-newest/.base
	$(MAKE) test VENV=.venv-newest TORCH='--upgrade torch transformers' TESTS='$(CORE)'
