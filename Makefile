# Each target sets up what it needs in .venv. Pass options on with ARGS, as in: make bench ARGS="--filter large"
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test test-arm lint bench

demo: $(VENV)/.installed
	$(BIN)/tilemma demo $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n auto $(ARGS)

# Off Arm, this builds an emulated Python in .venv-arm, which takes micromamba and apt.
test-arm: $(VENV)/.installed-dev
	$(BIN)/python scripts/test_arm.py $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

bench: $(VENV)/.installed-bench
	$(BIN)/tilemma bench $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $(VENV)/.installed $@
