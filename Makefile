PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow docs bench-setup

demo: .venv/base.installed
	$(BIN)/stockade demo --out runs/demo --force

test: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

test-slow: .venv/dev.installed
	$(BIN)/pytest --numprocesses=2 --dist=worksteal -m slow

docs: .venv/base.installed
	$(BIN)/stockade methods --markdown > docs/methods.md

bench-setup: .venv/bench.installed

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".$(if $(filter base,$*),,[$*])"
	touch $@
