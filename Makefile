VENV ?= .venv
BIN := $(VENV)/bin
# vLLM has no build for a newer Python than the one in .python-version.
PINNED := python$(shell cat .python-version)
# Once there is a venv, PYTHON need not be given again. gpu-check needs the machine's own torch.
FIRST_PYTHON = $(if $(filter-out gpu-check,$@),$(shell $(PINNED) -c '' 2>/dev/null && echo $(PINNED)))
PYTHON ?= $(if $(realpath $(BIN)/python),$(BIN)/python,$(or $(FIRST_PYTHON),python3))
CHECK_NODE = $(PYTHON) -B -m scripts.check_node $(VENV)$(if $(FORCE), --force)
MAKE_VENV = test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
PIP := $(BIN)/python -m pip --disable-pip-version-check install --quiet

export VLLM_NO_USAGE_STATS := 1
export DO_NOT_TRACK := 1

.PHONY: setup setup-gpu gpu-check demo paper-a100 paper-virtual node quick lint check check-alone check-rest \
	test bench peers bench-peers study-answer check-install study study-workloads \
	study-predictions study-gate study-gate-errors study-gpu-data \
	study-congestion study-diagnoses study-tuning

setup: $(VENV)/.virtual-gpu

# vLLM goes in without its CUDA packages. A torch that is already there, such as that of
# setup-gpu, is left alone. The prediction makes numba compile the simulator.
$(VENV)/.virtual-gpu: pyproject.toml constraints.txt scripts/vllm_cpu_requirements.py
	$(CHECK_NODE) --no-cuda
	$(MAKE_VENV)
	$(BIN)/python -c 'import torch' 2>/dev/null || $(PIP) -c constraints.txt torch
	$(PIP) -c constraints.txt --no-deps vllm
	$(BIN)/python scripts/vllm_cpu_requirements.py > $(VENV)/vllm-requirements.txt
	$(PIP) -c constraints.txt --no-warn-conflicts -r $(VENV)/vllm-requirements.txt -e '.[datasets,dev,ray]'
	$(BIN)/kvgauge predict -w mini-1:1 --gpu h200 --model meta-llama/Meta-Llama-3-8B >/dev/null 2>&1
	touch $@

# With ARGS='--vllm-bin PATH', that vLLM will be used, so none is installed.
OWN_VLLM = $(findstring --vllm-bin,$(ARGS))
EXTRAS := datasets,vllm
# This file is there while setup-gpu installs, and stays if it fails.
UNFINISHED := $(VENV)/.gpu-setup-unfinished

setup-gpu:
	$(CHECK_NODE) $(if $(OWN_VLLM),--no-cuda)
	$(MAKE_VENV)
	touch $(UNFINISHED)
	$(PIP) -c constraints.txt -e '.[$(if $(OWN_VLLM),datasets,$(EXTRAS))]'
	rm $(UNFINISHED)

# A venv that was installed by hand, as docs/offline.md does it, is used as it is.
NEEDS_SETUP = $(or $(wildcard $(UNFINISHED)),$(if $(wildcard $(BIN)/kvgauge),,yes))

# It needs no setup, only a PYTHON with torch. WHEELS is a folder of any packages that it lacks.
WHEELS ?= wheels
gpu-check:
	$(PYTHON) -m scripts.gpu_check $(WHEELS) $(ARGS)

demo: setup
	$(BIN)/kvgauge validate

# The suites. More options go in ARGS, as in: make paper-a100 ARGS=--dry-run
paper-a100 node quick: $(if $(NEEDS_SETUP),setup-gpu)
	$(BIN)/kvgauge validate $@ $(ARGS)

paper-virtual: setup
	$(BIN)/kvgauge validate $@ $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Lint and every test that starts no real server, side by side. The tests marked `alone` mostly
# wait, but must get a core the moment they ask, so the other tests run at a lower priority.
# Compiling first spares each of the tests' processes from it, where Python may not cache bytecode.
check: export OMP_NUM_THREADS := 1
check: setup
	$(BIN)/python -m compileall -q analysis harness workloads
	$(MAKE) --jobs=3 --keep-going --output-sync --no-print-directory check-alone check-rest lint

check-alone: setup
	$(BIN)/pytest -q -m 'alone and not real_server'

check-rest: setup
	nice -n 5 $(BIN)/pytest -q -n 3 --dist worksteal -m 'not alone and not real_server'

test: lint
	$(BIN)/pytest -n 3 -m 'not alone'
	$(BIN)/pytest -m alone

bench: setup
	$(BIN)/python scripts/bench_client.py
	$(BIN)/python scripts/bench_commands.py
	$(BIN)/python scripts/bench_planning.py $(ARGS)

# Each peer gets an environment of its own, since their requirements clash.
PEERS ?= results/peers
peers: $(PEERS)/aiperf/bin/aiperf $(PEERS)/guidellm/bin/guidellm

$(PEERS)/aiperf/bin/aiperf:
	$(PYTHON) -m venv $(PEERS)/aiperf
	$(PEERS)/aiperf/bin/pip install --quiet aiperf==0.13.0

$(PEERS)/guidellm/bin/guidellm:
	$(PYTHON) -m venv $(PEERS)/guidellm
	$(PEERS)/guidellm/bin/pip install --quiet guidellm==0.8.1

bench-peers: setup peers
	$(BIN)/python scripts/bench_peers.py $(PEERS) $(ARGS)

study-answer: setup peers
	$(BIN)/python scripts/study_answer.py $(PEERS)

check-install: ARGS ?= python3.15 python3.14
check-install: setup
	scripts/check_install.sh $(ARGS)

study: setup
	$(BIN)/python scripts/study_accuracy.py

study-workloads: setup
	$(BIN)/python scripts/study_workloads.py $(ARGS)

study-predictions: setup
	$(BIN)/python scripts/study_predictions.py $(ARGS)

study-congestion: ARGS ?= 0.97
study-gate study-congestion study-diagnoses study-tuning: study-%: setup
	$(BIN)/python scripts/study_$*.py $(ARGS)

study-gate-errors: setup
	OMP_NUM_THREADS=1 $(BIN)/python scripts/study_gate_errors.py $(ARGS)

# DATA holds gpu-runs/, kv_capacity_h100.csv and gpu-operators/, as docs/accuracy.md describes.
study-gpu-data: setup
	$(BIN)/python scripts/study_memory.py $(DATA)/kv_capacity_h100.csv
	$(BIN)/python scripts/study_roofline.py $(DATA)/gpu-operators
	$(BIN)/python scripts/study_gpu_runs.py $(DATA)/gpu-runs
