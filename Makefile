# Each target sets up .venv itself, and needs only Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
RANKS ?= 2
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install $(PIP_FLAGS) --disable-pip-version-check -c constraints.txt
BENCH_REQUIREMENTS := $(wildcard benchmarks/requirements.txt)

.PHONY: demo test test-gpu bench bench-gpu

demo: $(VENV)/.demo
	$(BIN)/python -m pxmap run -n $(RANKS) examples/train_gpt.py

test: $(VENV)/.test
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m ruff check .
	$(BIN)/python -m mypy pxmap
	$(BIN)/python -m pytest
	$(BIN)/python -m pytest --launcher=torchrun
	$(BIN)/python -m pytest --launcher=openmpi

test-gpu: $(VENV)/.test
	@$(BIN)/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())' || { \
		echo "This needs a GPU, and a build of torch with CUDA in $(VENV)."; exit 1; }
	PXMAP_TEST_DEVICE=cuda $(BIN)/python -m pytest
	PXMAP_TEST_DEVICE=cuda $(BIN)/python -m pytest --launcher=torchrun

bench-gpu: $(VENV)/.bench
	$(BIN)/python -m benchmarks torch --device cuda

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks --write

$(VENV)/.demo: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e '.[torch]'
	@touch $@

$(VENV)/.test: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e '.[torch,mlx,test]'
	@touch $@

$(VENV)/.bench: pyproject.toml constraints.txt $(BENCH_REQUIREMENTS) | $(BIN)/pip
	$(INSTALL) -e '.[torch,mlx]' $(addprefix -r ,$(BENCH_REQUIREMENTS))
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "pxmap needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv $(VENV)
