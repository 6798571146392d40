PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FOLDERS := $(shell find api inference guides models domains executors -type d -not -name __pycache__)

# Modules are compiled when first imported. Without that cache, each process takes twice as long to start.
unexport PYTHONDONTWRITEBYTECODE

PYTEST := pytest --numprocesses 2 --dist worksteal
LOWEST := .venv-lowest

# For `gpu` and `gpu-wheels`.
DEVICE ?= cuda
TABLE ?= gpu.md
WHEELS ?= wheels
FOR_PYTHON ?= 3.12
TORCH ?= 2.11.0
OFFLINE := .venv-gpu
GPU_TESTS = $(shell grep -rl --include="test_*.py" "mark\.gpu" tests)

.PHONY: demo lab notebooks docs test test-slow test-lowest test-gpu gpu gpu-wheels lint install

demo: install
	$(BIN)/cbns demo

lab: install
	$(BIN)/pip install --quiet --editable ".[dev,lab]" --config-settings editable_mode=strict
	$(BIN)/jupyter lab notebooks $(LAB_OPTIONS)

notebooks: install
	$(BIN)/python notebooks/refresh.py

docs: install
	$(BIN)/pip install --quiet --editable ".[dev,docs]" --config-settings editable_mode=strict
	$(BIN)/mkdocs build --strict

test: install
	$(BIN)/$(PYTEST) -m "not slow"

test-slow: install
	$(BIN)/$(PYTEST) -m slow

# Each dependency at exactly its floor, in an environment of its own. Not all floors have wheels for Python 3.12.
test-lowest:
	$(PYTHON) -m venv $(LOWEST)
	sed -nE '/^dependencies/,/^]/s/ *"(.+)>=([^,"]+).*/\1==\2/p' pyproject.toml > $(LOWEST)/floors.txt
	$(LOWEST)/bin/pip install --quiet --no-compile --constraint $(LOWEST)/floors.txt ".[dev]"
	$(LOWEST)/bin/$(PYTEST) -m "not slow"

test-gpu: install
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'There is no CUDA device.')"
	$(BIN)/pytest -m gpu

# Needs torch in $(PYTHON), and no network. The benchmark goes first and alone, as the tests would slow it.
gpu:
	@$(PYTHON) -W ignore -c "import importlib.util as u, sys; \
		u.find_spec('torch') or sys.exit('$(PYTHON) has no torch. Set PYTHON to one that has.'); import torch; \
		'$(DEVICE)' == 'cpu' or torch.cuda.is_available() or sys.exit('There is no CUDA device. DEVICE=cpu rehearses.')"
	$(PYTHON) benchmarks/offline.py install $(WHEELS) $(OFFLINE)
	$(OFFLINE)/bin/python benchmarks/devices.py --device $(DEVICE) --out $(TABLE) $(SIZES); measured=$$?; \
	$(OFFLINE)/bin/python -m pytest --numprocesses auto --maxprocesses 4 -m gpu $(GPU_TESTS) && exit $$measured

gpu-wheels:
	$(PYTHON) benchmarks/offline.py download $(WHEELS) --python $(FOR_PYTHON) --torch $(TORCH) $(if $(HAVE),--have $(HAVE))

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p cbns
	$(BIN)/lint-imports

install: $(VENV)/installed

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# A strict editable install links each file, so it is redone when a folder's listing changes.
$(VENV)/installed: pyproject.toml $(FOLDERS) | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable ".[dev]" --config-settings editable_mode=strict
	touch $@
