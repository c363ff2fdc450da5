# `make test-runtime`: the app on the container's exact pins, and the real Inferless CLI against a stand-in.
RUNTIME_FILE := inferless-runtime-config.yaml
PINS := $(shell sed -n 's/^ *- *\([^ ]*==[^ ]*\).*/\1/p' $(RUNTIME_FILE))
TEST_RUNNER := pytest pytest-xdist hypothesis xlsxwriter
# The CLI breaks on a newer click, and huggingface_hub needs one, so the two cannot share an environment.
CLI_PINS := inferless-cli==2.0.22 inferless==0.2.15 click==8.1.8

RUNTIME := $(ENVS)/runtime/pins-$(shell echo $(PINS) $(TEST_RUNNER) | cksum | cut -d' ' -f1)
CLI := $(ENVS)/cli/pins-$(shell echo $(CLI_PINS) | cksum | cut -d' ' -f1)

RUNTIME_TESTS := tests/inferless --ignore tests/inferless/test_deploy.py \
	tests/engine/test_parity.py tests/kernels/test_triton.py tests/kernels/test_cpu_*.py tests/chat/test_prompts.py \
	tests/documents/test_heic.py tests/documents/test_kinds.py tests/quant \
	tests/checkpoint/test_int4.py::test_the_tokens_are_those_of_the_values_that_its_library_unpacks

# The first of these that runs and is 3.10. A pyenv shim is on PATH even where it would refuse to run.
PYTHON310 ?= $(shell \
	for python in python3.10 $(PYTHON) "$${PYENV_ROOT:-$$HOME/.pyenv}"/versions/3.10*/bin/python \
		"$$(uv python find 3.10 2>/dev/null)"; do \
		"$$python" -c 'import sys; sys.version_info[:2] == (3, 10) or sys.exit(1); print(sys.executable)' 2>/dev/null && break; \
	done)
NO_PYTHON310 := The container and the Inferless CLI run on Python 3.10, and none was found. Install one, as with \
	`uv python install 3.10` or `pyenv install 3.10`, or name yours: make test-runtime PYTHON310=/path/to/python

# Made anew, so that a pin that was removed does not linger and hide a missing one.
define environment
	"$(or $(PYTHON310),$(error $(NO_PYTHON310)))" -m venv --clear $(@D)
	$(@D)/bin/python -m pip install $(1)
	$(@D)/bin/python -m pip check
	touch $@
endef

.PHONY: test-runtime
test-runtime: $(RUNTIME) $(CLI)  ## The app, the engine's parity, the kernels and the Inferless CLI, on the container's pins.
	INFERLESS_CLI_BIN=$(abspath $(ENVS))/cli/bin $(ENVS)/runtime/bin/python -m pytest -rsfE -m 'not slow' \
		-n $(WORKERS) --dist loadfile $(RUNTIME_TESTS)

$(RUNTIME):
	$(call environment,$(PINS) $(TEST_RUNNER))

$(CLI):
	$(call environment,$(CLI_PINS))
