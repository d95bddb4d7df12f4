BIN := .venv/bin
SETUP := pyproject.toml constraints.txt scripts/setup

.PHONY: demo test lint

demo: .venv/.base
	$(BIN)/python examples/demo.py

test: .venv/.development
	$(BIN)/python -m pytest -q -n auto --maxprocesses 12

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.base: $(SETUP)
	scripts/setup
	@touch $@

.venv/.development: $(SETUP)
	scripts/setup test,lint
	@touch $@ .venv/.base
