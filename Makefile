PYTHON ?= python3
VENV ?= .venv
FAULTS ?= 200
SIMULATED_FAULTS ?= 10000
SEED ?= 0
BENCHMARKS ?= steps watching stragglers restore stalls checkpoints memory traffic leaks lint simulate prediction healer scale supervised_steps recovery nnx_recovery goodput ray_recovery slurm_recovery
BIN := $(VENV)/bin

.PHONY: demo test test-long test-all test-clusters check docs chaos chaos-hosts simulation benchmarks gpu-check

demo: $(VENV)/.installed
	$(BIN)/elastic-fsm demo

test: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not long and not cluster'

test-all: test test-long

test-long: $(VENV)/.installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'long and not cluster'

test-clusters: $(VENV)/.installed-dev
	tests/isolated.sh $(BIN)/pytest -m cluster --numprocesses 2 --dist loadfile

check: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed
	$(BIN)/python docs/generate.py

chaos: $(VENV)/.installed-dev
	$(BIN)/python tests/chaos.py $(FAULTS) $(SEED)

chaos-hosts: $(VENV)/.installed-dev
	tests/isolated.sh $(BIN)/python tests/chaos_hosts.py $(FAULTS) $(SEED)

simulation: $(VENV)/.installed-dev
	$(BIN)/python tests/simulate_supervisor.py $(SIMULATED_FAULTS) $(SEED)

benchmarks: $(VENV)/.installed-dev
	missed=0; for name in $(BENCHMARKS); do tests/isolated.sh $(BIN)/python benchmarks/$$name.py || missed=1; done; exit $$missed

gpu-check: $(VENV)/.installed
	$(BIN)/python benchmarks/gpu_check.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@ $(VENV)/.installed
