PYTHON ?= python3
BIN := .venv/bin
OPTIONS := -q -n auto --maxprocesses 8
PYTEST := $(BIN)/pytest $(OPTIONS)
CLIENTS := .venv/clients
# What the newest torch pins. `make test-full` compiles every kernel under it too.
NEWEST_TRITON := 3.9.0

.PHONY: demo test test-full lint format

demo: .venv/ready
	$(BIN)/ottava train

test: .venv/ready
	$(PYTEST) -m "not slow"

test-full: $(CLIENTS)/ready .venv/triton-$(NEWEST_TRITON)
	$(CLIENTS)/bin/python -m pytest $(OPTIONS)
	PYTHONPATH=.venv/triton-$(NEWEST_TRITON) $(PYTEST) -k compile tests/kernels tests/pytorch/optimizers/test_optimizers.py

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/ready
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

.venv/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements-dev.txt -e ".[torch,plot]"
	[ "$$(uname)" != Linux ] || $(BIN)/python -c "import triton" 2>/dev/null || $(BIN)/pip install -q triton==3.6.0
	touch $@

# An environment on top of .venv, so that the clients see its torch but can change none of its packages.
$(CLIENTS)/ready: requirements-clients.txt .venv/ready
	$(BIN)/python -m venv $(CLIENTS)
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
		> "$$($(CLIENTS)/bin/python -c 'import site; print(site.getsitepackages()[0])')/base.pth"
	$(CLIENTS)/bin/pip install -q -c requirements-dev.txt -r requirements-clients.txt
	touch $@

.venv/triton-%: | .venv/ready
	$(BIN)/pip install -q --no-deps --target $@ triton==$*
