BIN := .venv/bin
SETUP := pyproject.toml constraints.txt scripts/setup
PYTEST := $(BIN)/python -m pytest -q -n auto
tests = $(foreach x,$(1),$(wildcard tests/test_$(x).py tests/*/test_$(x).py))

# What JAX's way of lowering a program can break: the hook, matching, regions and XLA's compiler.
HOOK := jax_internals backend
MATCHING := xla_gpu jax_features plan pointwise special_functions frontend_attributes constants \
	keys attention_backward cross_entropy regions loops meshes alignment assembler whole_models

# The tests that simulate few kernels, and compile almost none.
FAST := tests/fusion tests/emitters tests/simulator tests/targets tests/selection tests/configs \
	tests/report tests/snapshots $(call tests,kinds layering backend failures) \
	--ignore tests/configs/test_shipped.py --ignore tests/fusion/test_matmul_gradients.py

.PHONY: demo test test-fast test-newest lint snapshots accept-snapshots

demo: .venv/.base
	$(BIN)/python examples/demo.py

test: .venv/.development
	$(PYTEST) --maxprocesses 12

test-fast: .venv/.development
	$(PYTEST) --maxprocesses 4 $(FAST)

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
