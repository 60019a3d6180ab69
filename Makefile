PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet

.PHONY: run test test-latest lint docs

run: $(VENV)/.installed
	$(BIN)/python -m runner recipe=snip_lora

test: lint
	$(BIN)/python -m pytest -q -n 2

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The tests on the newest transformers, trl and datasets, in an environment of their own.
test-latest:
	grep -vE '^(transformers|trl|datasets|unsloth)==' constraints.txt > .constraints-latest.txt
	$(PYTHON) -m venv .venv-latest
	.venv-latest/bin/python -m pip install --quiet -c .constraints-latest.txt --upgrade -e ".[dev]" transformers trl datasets
	rm .constraints-latest.txt
	.venv-latest/bin/python -m pytest -q -n 2

docs: $(VENV)/.installed
	$(BIN)/python -m runner recipes --keys > docs/keys.md

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	@echo "Installing into $(VENV); this takes a few minutes."
	$(INSTALL) -c constraints.txt -e .
	$(BIN)/python -m compileall -q runner hydra_plugins
	touch $@

# Unsloth's source is only read, to check our calls against it, so it goes in without dependencies.
$(VENV)/.installed-dev: $(VENV)/.installed
	$(INSTALL) -c constraints.txt -e ".[dev]"
	$(INSTALL) -c constraints.txt --no-deps --upgrade --target $(VENV)/unsloth-source unsloth
	touch $@
