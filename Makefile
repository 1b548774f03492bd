PYTHON ?= python3
JOBS ?= 2
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/.runtime
	$(BIN)/fastlook ask "What is in this photo?" examples/photo.jpg --max-tokens 80

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n $(JOBS) --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[dev]"
	touch $@ .venv/.runtime
