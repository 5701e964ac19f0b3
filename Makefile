PYTHON ?= python3
BIN := .venv/bin
OPTIONS := -q -n auto --maxprocesses 8
PYTEST := $(BIN)/pytest $(OPTIONS)
CLIENTS := .venv/clients
# What the newest torch pins. `make test-full` compiles every kernel under it too.
NEWEST_TRITON := 3.9.0
# The newest JAX and Megatron-Core need Python 3.12. Where there is one, `make test-full` tests them too.
NEWEST := .venv/python-3.12
PYTHON_312 ?= $(shell for python in python3.12 "$$(pyenv root 2>/dev/null)"/versions/3.12*/bin/python; do \
	"$$python" -c "" 2>/dev/null && echo "$$python" && break; done)
JAX_SELECTION := -m "not slow" $(addprefix tests/jax/test_,attention.py drop_in.py experts.py)

.PHONY: demo test test-full test-newest-jax test-newest-megatron lint format

demo: .venv/ready
	$(BIN)/ottava train

test: .venv/ready
	$(PYTEST) -m "not slow"

test-full: $(CLIENTS)/ready .venv/triton-$(NEWEST_TRITON)
	$(CLIENTS)/bin/python -m pytest $(OPTIONS)
	PYTHONPATH=.venv/triton-$(NEWEST_TRITON) $(PYTEST) -k compile tests/kernels tests/pytorch/optimizers/test_optimizers.py
	$(if $(PYTHON_312),$(MAKE) test-newest-jax test-newest-megatron,\
		@echo "No Python 3.12 was found, so the newest JAX and Megatron-Core are not tested")

test-newest-jax: $(NEWEST)/ready
	$(NEWEST)/bin/python -m pytest -q $(JAX_SELECTION)

test-newest-megatron: $(NEWEST)/ready
	$(NEWEST)/bin/python -m pytest -q tests/compat/test_megatron.py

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

$(NEWEST)/ready: requirements-python-3.12.txt requirements-dev.txt | .venv/ready
	$(PYTHON_312) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install -q -r $< $$(grep ^torch requirements-dev.txt)
	touch $@

.venv/triton-%: | .venv/ready
	$(BIN)/pip install -q --no-deps --target $@ triton==$*
