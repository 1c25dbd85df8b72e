PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
INSTALL := $(BIN)/pip install --progress-bar off --constraint constraints.txt
# Most of pulumi_gcp is for Google services that nothing here imports.
UNUSED_SERVICES := pulumi_gcp/(?!(artifactregistry|cloudrunv2|config|monitoring|projects|pubsub|serviceaccount|storage)/)\w+/

.PHONY: demo test quick cluster soak lint bench pins

demo: $(INSTALLED)
	$(BIN)/orgpipes demo

# More workers than cores, because many tests wait for a server.
test: lint
	$(BIN)/pytest -n 4 --dist worksteal

# Lint, types and every test that needs no server.
quick: lint
	$(BIN)/pytest -n 2 -m 'not servers and not slow and not cluster'

cluster: $(INSTALLED)
	$(BIN)/pytest -m cluster

# Random histories on real servers. SEEDS, STEPS and JOBS are described in docs/develop/testing.md.
soak: $(INSTALLED)
	SEEDS='$(SEEDS)' STEPS='$(STEPS)' JOBS='$(JOBS)' $(BIN)/pytest -m soak --capture=no --quiet tests/soak

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.topology
	$(BIN)/python -m benchmarks.watch
	$(BIN)/python -m benchmarks.status
	$(BIN)/python -m benchmarks.republisher
	$(BIN)/python -m benchmarks.retry_limit

# Record the versions in .venv as the ones to install.
pins:
	$(BIN)/pip list --format freeze --exclude orgpipes --exclude setuptools > constraints.txt

# Every Pulumi run calls `pip list`, which a recent pip answers in half the time. compileall, unlike pip,
# uses all the cores and covers the checkout.
$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("orgpipes needs Python 3.11 or later. Run: make PYTHON=python3.11 ...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) pip
	$(INSTALL) --no-compile --editable '.[dev]'
	-$(BIN)/python -m compileall -q -j 0 -x '$(UNUSED_SERVICES)' .venv/lib stacks components orgpipes republisher_job
	touch $@
