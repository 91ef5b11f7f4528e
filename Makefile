# Needs only Python 3.11-3.13 and make. PYTHON=... chooses the interpreter; ARGS=... goes to the command.
SUPPORTED := import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))
PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11 python; do \
	$$p -c '$(SUPPORTED)' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
INSTALLED := .venv/.installed
# The extra that suits this machine's NVIDIA driver and oldest card, if it has any. CUDA= keeps to CPUs.
CUDA ?= $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | \
	awk -F, '$$1 + 0 >= 525 { n++; old += $$1 + 0 < 580 || $$2 + 0 < 7.5 } END { if (n) print old ? "cuda" : "cuda13" }')

.PHONY: install test run lint docs bench gpu

install: $(INSTALLED)

test: install
	$(BIN)/python -m pytest -q --numprocesses 2 --dist loadfile $(ARGS)

run: install $(addprefix $(INSTALLED)-,$(CUDA))
	$(BIN)/python examples/dqn.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

docs: install
	$(BIN)/mkdocs build --strict

bench: install $(addprefix $(INSTALLED)-,$(CUDA))
	$(BIN)/python -m benchmarks $(ARGS)

gpu: install $(addprefix $(INSTALLED)-,$(CUDA))
	PYTHON=$(BIN)/python .ci/gpu $(ARGS)

$(BIN)/uv:
	@"$(PYTHON)" -c '$(SUPPORTED)' 2>/dev/null || \
		{ echo "stepstream needs Python 3.11, 3.12 or 3.13; name one: make PYTHON=/path/to/python" >&2; exit 1; }
	"$(PYTHON)" -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

# uv ignores pip's settings, so pip is the way out behind a mirror. Without bytecode, Ray starts three times
# slower; UNUSED, most of what is installed, is left for Python to compile if it ever needs it.
UNUSED := /(tests|ray/(air|data|llm|rllib|serve|train|tune)|fontTools|google/cloud|matplotlib|mypyc?|orbax|pandas|pip|scipy|setuptools)/
$(INSTALLED): pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable ".[dev]" || \
		$(BIN)/python -m pip install --editable ".[dev]"
	@$(BIN)/python -W ignore -m compileall -qq -j0 -x '$(UNUSED)' .venv/lib proto workers service || true
	@touch $@

# JAX's two CUDA plugins cannot be installed together.
$(INSTALLED)-%: $(INSTALLED)
	@echo "Installing JAX for this machine's GPU, a few GB; \`make run CUDA=\` does without."
	@rm -f $(INSTALLED)-*
	@$(BIN)/uv pip uninstall --quiet --python $(BIN)/python $(foreach n,12 13,jax-cuda$(n)-plugin jax-cuda$(n)-pjrt)
	$(BIN)/uv pip install --python $(BIN)/python --editable ".[dev,$*]" || \
		$(BIN)/python -m pip install --editable ".[dev,$*]"
	@touch $@
