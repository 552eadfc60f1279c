# Each target sets up what it needs in .venv, at the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test install notebook bench learn

run: .venv/has-core  ## Train PPO on CartPole.
	$(BIN)/python -m fastrl_buffers.examples.ppo --steps 50000

test: .venv/has-test  ## Lint, check types and test.
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2

install: .venv/has-all  ## Install every extra.

notebook: .venv/has-notebook  ## Open the quickstart in JupyterLab.
	$(BIN)/jupyter lab $(JUPYTER_FLAGS) nbs/quickstart.ipynb

bench: .venv/has-bench  ## Measure speed and memory beside the peers.
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks

learn: .venv/has-core  ## Train the examples with three seeds each.
	$(BIN)/python -m benchmarks.learn

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable '.$(if $(filter core,$*),,[$*])'
	touch $@
