# Each target sets up what it needs in .venv, at the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
LEROBOT ?= .venv/lerobot
TORCH_INDEX ?=

.PHONY: run test test-long test-lowest install dependencies notebook bench stress api cluster learn mujoco atari imitate lerobot robot gpu

run: .venv/has-core  ## Train PPO on CartPole.
	$(BIN)/python -m fastrl_buffers.examples.ppo --steps 50000

test: .venv/has-test  ## Lint, check types and test.
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2 -m 'not long' --hypothesis-profile=quick

test-long: .venv/has-test .venv/has-notebook  ## Run the tests that take long, those in a browser, and the device tests.
	$(BIN)/pytest -n 2 -m long
	SIMULATE_DEVICE=1 $(BIN)/pytest -n 2 -m device

test-lowest:  ## Run `test`'s tests with each dependency at the lowest version that pyproject.toml allows.
	$(PYTHON) -m venv .venv/lowest
	sed -nE '/setuptools/d; s/\[[a-z0-9,]+\]//g; s/"([a-z0-9-]+)>=([0-9.]+)/\n@\1==\2\n/gp' pyproject.toml \
		| sed -n 's/^@//p' > .venv/lowest/constraints.txt
	.venv/lowest/bin/pip install --constraint .venv/lowest/constraints.txt --editable '.[test]'
	.venv/lowest/bin/pytest -n 2 -m 'not long'

gpu: .venv/has-test  ## Run the tests and the benchmark that need CUDA, within eight minutes.
	$(BIN)/python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch finds no CUDA device")'
	timeout 300 $(BIN)/pytest -n 4 -m device --hypothesis-profile=quick
	timeout 150 $(BIN)/python -m benchmarks.simulator cuda

install: dependencies  ## Install every extra, and compile the usual kernels.
	$(BIN)/fastrl-buffers compile

dependencies: .venv/has-all
	touch $(addprefix .venv/has-,core test notebook bench ray minari)

notebook: .venv/has-notebook  ## Open the quickstart in JupyterLab.
	$(BIN)/jupyter lab $(JUPYTER_FLAGS) nbs/1_quickstart.ipynb

bench: .venv/has-bench .venv/ragged-buffer  ## Measure speed and memory beside the peers, and fail if a figure breaks its floor.
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks

stress: .venv/has-test  ## Look for leaks over ten million steps and short-lived lanes, and try very large sizes.
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.stress

api: .venv/has-core  ## Generate docs/api.md.
	$(BIN)/python docs/reference.py

cluster: .venv/has-ray  ## Run two Ray nodes in network namespaces, kill one, and cut their link.
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.cluster

learn: .venv/has-ray  ## Train the examples with three seeds each.
	$(BIN)/python -m benchmarks.learn

mujoco: .venv/has-bench  ## Train PPO on MuJoCo for a million steps, and time it beside SB3.
	$(BIN)/python -m benchmarks.on_policy

atari: .venv/has-test  ## Train Data-Efficient Rainbow on two games for 100,000 steps.
	$(BIN)/python -m benchmarks.learn games

imitate: .venv/has-minari  ## Train with GAIL, VAIL, curiosity and cloning, with three seeds each.
	$(BIN)/python -m benchmarks.imitation

lerobot: .venv/has-bench $(LEROBOT)/ready  ## Check our datasets with LeRobot itself, and time both readers.
	$(BIN)/python -m benchmarks.with_lerobot $(LEROBOT)/bin/python

robot: .venv/has-test  ## Record at 30 Hz beside a busy learner, and time appends to a growing dataset.
	$(BIN)/python -m benchmarks.robot

# This peer asks for numpy 1, so no extra can hold it. It runs under numpy 2.
.venv/ragged-buffer: constraints.txt | $(BIN)/pip
	$(BIN)/pip install --no-deps --constraint constraints.txt ragged-buffer
	touch $@

# Later builds of torchcodec on PyPI need CUDA.
$(LEROBOT)/ready:
	micromamba create --yes --prefix $(abspath $(LEROBOT)) --channel conda-forge \
		python=3.12 pip 'pytorch=2.13.0=cpu_generic*' 'torchvision=0.28.0=cpu*' ffmpeg=8
	$(LEROBOT)/bin/python -m pip install --only-binary :all: \
		'lerobot[dataset]==0.7.1' torch==2.13.0 torchcodec==0.11.1 'gymnasium==1.4.*' 'numpy==2.4.*'
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# pip would compile on one core. A file of torch's tests needs Python 3.12, and fails compileall below that.
.venv/has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(if $(TORCH_INDEX),$(BIN)/pip install --no-compile --no-deps --constraint constraints.txt --index-url $(TORCH_INDEX) torch)
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable '.$(if $(filter core,$*),,[$*])'
	$(BIN)/python -m compileall -qq -j 0 .venv/lib || true
	touch $@
