# Each target sets up what it needs in .venv. It takes the Python of .python-version and a C++17 compiler.
PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALL ?= $(BIN)/pip install --no-compile
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
INSTALLED := .venv/installed

.PHONY: demo test test-all lint notebooks install

demo: $(INSTALLED)
	$(BIN)/agriseg demo -o agriseg-demo --overwrite

test: $(INSTALLED)-dev
	$(PYTEST) -m 'not slow'

test-all: $(INSTALLED)-dev
	$(PYTEST)

lint: $(INSTALLED)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	find custom_ops examples \( -name '*.h' -o -name '*.c' -o -name '*.cc' \) -exec $(BIN)/clang-format --dry-run --Werror {} +

# Two at a time, since most of each is Python tracing a graph on one core.
notebooks: $(INSTALLED)-dev
	ls notebooks/*.ipynb | PATH="$(CURDIR)/$(BIN):$$PATH" xargs -n 1 -P 2 jupyter execute --timeout 900

install: $(INSTALLED)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

SOURCES := pyproject.toml setup.py $(shell find custom_ops -type f)

$(INSTALLED): $(SOURCES) | $(BIN)/pip
	$(INSTALL) --editable .
	touch $@

$(INSTALLED)-dev: $(SOURCES) | $(BIN)/pip
	$(INSTALL) --editable '.[dev,bags,geo,onnx,litert]'
	touch $@ $(INSTALLED)
