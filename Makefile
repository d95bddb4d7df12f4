BIN := .venv/bin
SETUP := pyproject.toml constraints.txt scripts/setup
PYTEST := $(BIN)/python -m pytest -q -n auto
tests = $(strip $(foreach x,$(1),$(wildcard tests/test_$(x).py tests/*/test_$(x).py)))

# What JAX's way of lowering a program can break: the hook, matching, regions and XLA's compiler.
HOOK := jax_internals backend
MATCHING := xla_gpu jax_features plan pointwise special_functions frontend_attributes constants \
	keys loops meshes alignment assembler whole_models planning module_cache

# From the files that mostly test kernels, the tests that depend on JAX's spellings.
SPELLINGS := \
	$(addprefix $(call tests,attention_backward)::test_, \
		softmax_with_its_custom_jvp at_full_size_it_fuses_by_default_and_in_place) \
	$(call tests,packed_projections)::test_xla_only_converts_dq \
	$(call tests,tied_embeddings)::test_a_step_stores_no_gradient_in_f32 \
	$(call tests,attention_forms)::test_every_dot_fuses_and_no_scores_reach_memory \
	$(addprefix $(call tests,cross_entropy)::test_, \
		each_program_meets_the_contract each_spelling_and_its_gradient_meet_the_contract) \
	$(addprefix $(call tests,regions)::test_, \
		no_scores_are_left_and_the_gradient_meets_the_contract \
		a_barrier_of_the_users_own_keeps_its_constant)

# The tests that simulate few kernels, and compile almost none.
FAST := tests/fusion tests/emitters tests/simulator tests/targets tests/selection tests/configs \
	tests/report tests/snapshots $(call tests,kinds layering backend failures) \
	--ignore tests/fusion/test_matmul_gradients.py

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
		$(call tests,$(MATCHING) $(HOOK)) $(SPELLINGS) -k "not random and not registers"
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
