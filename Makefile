PYTHON ?= python3
BIN := .venv/bin
# Tests and benchmarks start Ray, vLLM and process groups. Where a network namespace can be made, they get
# one with loopback alone.
ISOLATE ?= $(shell scripts/loopback-only true 2>/dev/null && echo scripts/loopback-only)
WORKERS ?= -n 2 --dist loadgroup

.PHONY: setup demo test test-all test-gpu lint bench models

setup: .venv/.installed

.venv/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: set PYTHON=")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	test -x $(BIN)/uv || $(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/rollout demo

# Trainers' environments, with the light install and no vLLM. uv links their large packages from its cache.
.venv/light/.installed: TRAINER = 'transformers<5.11' peft
.venv/verl/.installed: TRAINER = 'verl[verl-core]==0.9.1'
.venv/%/.installed: light/pyproject.toml .venv/.installed
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --editable ./light $(TRAINER) \
		$$($(BIN)/uv pip freeze --quiet --python $(BIN)/python | grep -E '^(ray|torch)==')
	touch $@

# One of its dependencies needs a C compiler, which `make setup` does not.
.venv/reasoning-gym: | setup
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $@ reasoning-gym==0.1.25 || (rm -r $@; false)

test: setup .venv/light/.installed .venv/reasoning-gym
	$(ISOLATE) $(BIN)/python -m pytest $(WORKERS) -m 'not slow' $(ARGS)

# It has a folder of its own, since accelerate and TRL would import it in every test.
.venv/deepspeed: | setup
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $@ --no-deps deepspeed hjson py-cpuinfo

# Clients of the trainer's endpoint. Neither can share the service's environment, and SkyRL needs Python 3.12.
.venv/skyrl: | setup
	$(BIN)/uv venv --quiet --python 3.12 $@
	$(BIN)/uv pip install --quiet --python $@ skyrl==0.5.0 vllm==0.33.0 ray==2.57.0 \
		jaxtyping loguru omegaconf orjson skyrl-gym || (rm -r $@; false)

.venv/verifiers: | setup
	$(BIN)/uv venv --quiet --python $(BIN)/python $@
	$(BIN)/uv pip install --quiet --python $@ verifiers==0.4.0 renderers==0.1.12 transformers || (rm -r $@; false)

# Real agents, each in a folder of its own. OpenHands needs Python 3.12, and the first two need npm.
AGENTS := $(addprefix .venv/,claude-code codex openhands mini-swe-agent verifiers-wheels)
.venv/claude-code: PACKAGES = @anthropic-ai/claude-code@2.1.358
.venv/codex: PACKAGES = @openai/codex@0.177.4
.venv/claude-code .venv/codex: | setup
	npm install --silent --no-audit --no-fund --prefix $@ $(PACKAGES) || (rm -rf $@; false)

.venv/openhands: PACKAGES = openhands-sdk==1.73.1 openhands-tools==1.73.1
.venv/openhands: INTERPRETER = 3.12
.venv/mini-swe-agent: PACKAGES = mini-swe-agent==2.4.6
.venv/mini-swe-agent: INTERPRETER = $(BIN)/python
.venv/openhands .venv/mini-swe-agent: | setup
	$(BIN)/uv venv --quiet --python $(INTERPRETER) $@
	$(BIN)/uv pip install --quiet --python $@ $(PACKAGES) || (rm -r $@; false)

# verifiers' harness installs these at each start, and the tests have no network.
.venv/verifiers-wheels: | .venv/verifiers
	$(BIN)/python -m pip download --quiet --dest $@ openai mcp==2.0.0 httpx httpx2 tenacity certifi || (rm -rf $@; false)

test-all: setup models .venv/deepspeed .venv/light/.installed .venv/verl/.installed .venv/skyrl .venv/verifiers \
		.venv/reasoning-gym $(AGENTS)
	$(ISOLATE) $(BIN)/python -m pytest $(WORKERS) $(ARGS)

test-gpu: setup
	$(ISOLATE) $(BIN)/python -m pytest -m gpu tests/gpu $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The benchmarks and the slow tests have no network, so their models are downloaded first.
MODELS := HuggingFaceTB/SmolLM2-135M HuggingFaceTB/SmolLM2-135M-Instruct HuggingFaceTB/SmolVLM-256M-Instruct
models: setup
	$(BIN)/python -c 'import sys; from rollout.models.checkpoint import locate; list(map(locate, sys.argv[1:]))' $(MODELS)

bench: setup models
	$(ISOLATE) $(BIN)/python -m benchmarks $(ARGS)
