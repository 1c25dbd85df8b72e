PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test lint bench pins

demo: $(INSTALLED)
	$(BIN)/orgpipes demo

test: lint
	$(BIN)/pytest -n 2

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.topology
	$(BIN)/python -m benchmarks.republisher

# Record the versions in .venv as the ones to install.
pins:
	$(BIN)/pip list --format freeze --exclude orgpipes --exclude pip --exclude setuptools > constraints.txt

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("orgpipes needs Python 3.11 or later. Run: make PYTHON=python3.11 ...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --progress-bar off --constraint constraints.txt --editable '.[dev]'
	touch $@
