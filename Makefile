PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# Two test processes share the cores, so idle threads must sleep and not spin.
# Tests start many more, which should not each compile our source to bytecode.
PYTEST := OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder
OTHER_TORCH := 2.11 2.14

.PHONY: demo lint test pytest test-quick test-full test-gpu smoke peers

# What it takes to run the engine.
$(VENV)/runnable: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e .
	touch $@

# That, and the tools to develop it.
$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@ $(VENV)/runnable

demo: $(VENV)/runnable
	$(BIN)/compiled-llm generate $(MODEL) --chat --temperature 0 --prompt 'What is the capital of France?'

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Side by side, since tests that wait for a server or a rank leave a core idle.
test: $(VENV)/installed
	$(MAKE) --jobs 2 lint pytest

pytest: $(VENV)/installed
	$(PYTEST)

# Only the tests that compile nothing.
test-quick: $(VENV)/installed
	$(PYTEST) -m 'not slow and not gpu and not compiles'

# Client libraries whose pins clash with ours. A test runs them against a server on loopback.
.venv-clients/installed:
	$(PYTHON) -m venv .venv-clients
	.venv-clients/bin/pip install --quiet litellm openai-agents
	touch $@

test-full: lint smoke .venv-clients/installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[eval]'
	$(PYTEST) -m 'not gpu'

# The oldest and newest torch that we support, each in an environment of its own.
smoke: $(OTHER_TORCH:%=smoke-%)

smoke-%:
	$(PYTHON) -m venv .venv-torch$*
	.venv-torch$*/bin/pip install --quiet 'torch==$*.*' pytest -e .
	.venv-torch$*/bin/pytest -m 'not gpu' tests/end_to_end/test_smoke.py

# Installs nothing: it is for a machine that has its own torch, and perhaps no network.
test-gpu:
	$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("make test-gpu needs a CUDA device")'
	$(PYTHON) -m tests.gpu.run gpu-results $(GPU_FLAGS)

peers: $(VENV)/installed
	$(BIN)/python -m compiled_llm.bench.peers .peers
