# Each target sets up its environment itself, and needs only Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
RANKS ?= 2
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install $(PIP_FLAGS) --disable-pip-version-check -c constraints.txt
BENCH_REQUIREMENTS := $(wildcard benchmarks/requirements.txt)

# test-gpu and bench-gpu use PYTHON's own torch. For a machine with no network, `make wheels`
# elsewhere fetches all else that they need. See docs/support.md.
DEVICE ?= cuda
GPU_VENV ?= .venv-gpu
WHEELS ?= wheelhouse
WHEEL_PYTHON ?= 3.12
WHEEL_MACHINE ?= x86_64
GPU_PYTHON := $(GPU_VENV)/bin/python
GPU_INSTALL := $(GPU_PYTHON) -m pip install -q --disable-pip-version-check \
	$(if $(wildcard $(WHEELS)/*.whl),--no-index --find-links $(WHEELS))
GPU_NEEDS = hypothesis pytest safetensors $(shell $(PYTHON) -c 'import shlex, tomllib; \
	print(shlex.join(tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"]))')
NEEDS_GPU = @[ $(DEVICE) != cuda ] || $(GPU_PYTHON) -c 'import sys, torch; \
	torch.cuda.is_available() or sys.exit("This needs a GPU, and a PYTHON whose torch has CUDA.")'

.PHONY: demo docs test test-slow test-mac test-gpu bench bench-gpu wheels

demo: $(VENV)/.demo
	$(BIN)/python -m pxmap run -n $(RANKS) examples/train_gpt.py

docs: $(VENV)/.docs
	$(BIN)/python -m zensical build --clean --strict

test: $(VENV)/.test docs
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m ruff check .
	$(BIN)/python -m mypy pxmap
	$(BIN)/python -m pytest -m 'not slow'
	$(BIN)/python -m pytest --launcher=torchrun
	$(BIN)/python -m pytest --launcher=openmpi
	$(BIN)/python -m pytest --launcher=ring
	$(BIN)/python -m pytest --launcher=libfabric

# Real models, 8 ranks, and the cases that `make test` leaves out. See tests/conftest.py.
test-slow: $(VENV)/.test
	$(BIN)/python -m pytest -m slow

# With HOSTFILE=FILE, it tries those hosts too. See docs/macs.md.
test-mac: $(VENV)/.mac
	$(BIN)/python tests/mac/mac_report.py $(if $(HOSTFILE),--hostfile '$(HOSTFILE)')

test-gpu: $(GPU_VENV)/.ready
	$(NEEDS_GPU)
	PXMAP_TEST_DEVICE=$(DEVICE) $(GPU_PYTHON) -m pytest $(FLAGS)

bench-gpu: $(GPU_VENV)/.ready
	$(NEEDS_GPU)
	$(GPU_PYTHON) -m benchmarks single torch --device $(DEVICE) --workloads gpt-85m \
		--systems pmap ddp shard-step shard-layer fsdp2 $(FLAGS)

wheels:
	$(PYTHON) -m pip download --only-binary=:all: --python-version $(WHEEL_PYTHON) \
		$(foreach n,17 24 27 28,--platform manylinux_2_$(n)_$(WHEEL_MACHINE)) \
		--platform manylinux2014_$(WHEEL_MACHINE) -d $(WHEELS) $(GPU_NEEDS)

# This environment sees PYTHON's packages, also if PYTHON is in a virtual environment itself, and
# adds those that are missing. It always gets its own MPI, since the machine's may be of any kind.
$(GPU_VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv --clear --without-pip $(GPU_VENV)
	$(PYTHON) -c 'import sys; print("$(CURDIR)", *filter(None, sys.path), sep="\n")' > \
		"$$($(GPU_PYTHON) -c 'import site; print(site.getsitepackages()[0])')/outer.pth"
	$(GPU_INSTALL) --ignore-installed --no-deps mpi4py mpich
	$(GPU_INSTALL) $(GPU_NEEDS)
	@touch $@

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks --write

$(VENV)/.demo: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e '.[torch]'
	@touch $@

$(VENV)/.docs: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e '.[docs]'
	@touch $@

$(VENV)/.test: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e '.[torch,mlx,test]'
	@touch $@

$(VENV)/.mac: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) -e '.[torch,mlx]' mlx-lm
	@touch $@

$(VENV)/.bench: pyproject.toml constraints.txt $(BENCH_REQUIREMENTS) | $(BIN)/pip
	$(INSTALL) -e '.[torch,mlx]' $(addprefix -r ,$(BENCH_REQUIREMENTS))
	@touch $@

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "pxmap needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv $(VENV)
