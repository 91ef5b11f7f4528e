# Needs only Python 3.11-3.13 and make. PYTHON=... chooses the interpreter; ARGS=... goes to the command.
SUPPORTED := import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))
PYTHON ?= $(shell for p in python3 python3.13 python3.12 python3.11 python; do \
	$$p -c '$(SUPPORTED)' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install test run lint bench

install: $(INSTALLED)

test: install
	$(BIN)/python -m pytest -q $(ARGS)

run: install
	$(BIN)/python examples/dqn.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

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
