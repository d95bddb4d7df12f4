BIN := .venv/bin
SETUP := pyproject.toml constraints.txt scripts/setup
PYTEST := $(BIN)/python -m pytest -q -n auto
tests = $(foreach x,$(1),$(wildcard tests/test_$(x).py tests/*/test_$(x).py))

# What JAX's way of lowering a program can break: the hook, matching, regions and XLA's compiler.
HOOK := jax_internals backend
MATCHING := xla_gpu jax_features plan pointwise special_functions frontend_attributes constants \
	keys attention_backward cross_entropy regions meshes alignment assembler whole_models

.PHONY: demo test test-newest lint snapshots accept-snapshots

demo: .venv/.base
	$(BIN)/python examples/demo.py

test: .venv/.development
	$(PYTEST) --maxprocesses 12

test-newest: .venv/.development
	scripts/newest-jax
	PYTHONPATH=.venv/newest-cuda JAX_PLATFORMS=cpu $(PYTEST) --maxprocesses 4 \
		$(call tests,$(MATCHING) $(HOOK)) -k "not random and not registers"
	PYTHONPATH=.venv/newest JAX_PLATFORMS=cpu $(PYTEST) --maxprocesses 4 \
		$(call tests,$(HOOK) jax_features special_functions)

snapshots: .venv/.development
	$(BIN)/python -m tests.snapshots compare

accept-snapshots: .venv/.development
	$(BIN)/python -m tests.snapshots accept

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
