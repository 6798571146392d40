PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FOLDERS := $(shell find api inference guides models domains executors -type d -not -name __pycache__)

# Modules are compiled when first imported. Without that cache, each process takes twice as long to start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lab test test-gpu lint install

demo: install
	$(BIN)/cbns demo

lab: install
	$(BIN)/pip install --quiet --editable ".[dev,lab]" --config-settings editable_mode=strict
	$(BIN)/jupyter lab notebooks $(LAB_OPTIONS)

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-gpu: install
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'There is no CUDA device.')"
	$(BIN)/pytest -m gpu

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
