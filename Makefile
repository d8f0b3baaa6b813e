PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Or each of the tests' subprocesses would compile kcache and the client libraries anew.
unexport PYTHONDONTWRITEBYTECODE
# Tests spend half their time waiting, so even two cores keep three workers busy.
PARALLEL ?= --numprocesses=3 --dist=worksteal
# Further requirements, such as PIN=kubernetes-asyncio==32.0.0. Give them a VENV of their own.
PIN ?=

.PHONY: demo test test-real test-oldest test-package lint bench bench-programs soak

demo: $(VENV)/.examples
	$(BIN)/python examples/node_drain.py --demo

test: $(VENV)/.dev
	$(BIN)/pytest -m "not real and not slow" $(PARALLEL) $(ARGS)

test-real: $(VENV)/.dev
	$(BIN)/pytest -m real $(ARGS)

VARIANTS := test-oldest test-python3.14 test-uvloop test-kubernetes35 test-kubernetes36
.PHONY: test-slow $(VARIANTS)

test-slow: $(VENV)/.dev
	$(BIN)/pytest -m "slow and not real" $(PARALLEL) $(ARGS)

$(VARIANTS): test-%: $(VENV)/.dev
	UV=$(BIN)/uv PYTHON=$(PYTHON) bash .ci/variant $* $(PARALLEL) $(ARGS)

test-package:
	PYTHON=$(PYTHON) bash .ci/check-package

.PHONY: docs reference
reference: $(VENV)/.docs
	$(BIN)/python docs/make_reference.py >docs/reference.md

docs: $(VENV)/.docs
	$(BIN)/python docs/make_reference.py | diff docs/reference.md - || { echo "Run: make reference"; false; }
	$(BIN)/mkdocs build

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

# Each real program gets a virtual environment of its own, with kcache beside it.
PROGRAMS := $(patsubst %.txt,.venv-programs/%/.installed,$(notdir $(wildcard benchmarks/programs/*.txt)))

bench-programs: $(VENV)/.bench $(PROGRAMS)
	$(BIN)/python -m benchmarks.programs $(ARGS)

.venv-programs/%/.installed: benchmarks/programs/%.txt pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $< --editable .
	touch $@

soak: $(VENV)/.dev
	$(BIN)/python -m tests.history.soak $(ARGS)

# $(VENV)/.NAME records that the extra NAME is installed.
$(VENV)/.%: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[$*]" $(PIN)
	touch $@
