PYTHON ?= python3
JOBS ?= 2
BIN := .venv/bin
LOCK := requirements-dev.lock

# uv installs no bytecode, so every process of the tests would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test pytest lint lock

demo: .venv/.runtime
	$(BIN)/fastlook ask "What is in this photo?" examples/photo.jpg --max-tokens 80

test: .venv/.dev
	$(MAKE) -j2 --no-print-directory lint pytest

pytest: .venv/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n $(JOBS) --dist loadfile

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Without the CUDA libraries, which torch's build picks.
lock:
	$(BIN)/pip check
	$(BIN)/pip freeze --exclude-editable | grep -vE '^(triton|cuda-|nvidia-(cu|n))' > $(LOCK)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

.venv/.dev: pyproject.toml $(LOCK) | $(BIN)/python
	$(BIN)/pip install -q uv -c $(LOCK)
	$(BIN)/uv pip install -q --python $(BIN)/python -e ".[dev]" -c $(LOCK)
	touch $@ .venv/.runtime
