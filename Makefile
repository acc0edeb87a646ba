PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers
BENCH := step
PORT := 8000

.PHONY: demo test lint bench constraints

demo: .venv/demo.installed
	@$(BIN)/onnstream demo --port $(PORT)

test: .venv/dev.installed
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Measures, and rewrites the tables in docs/benchmarks.md, which lists the other names. Needs ONNSTREAM_DATA.
bench: .venv/dev.installed $(PEERS)/installed
	$(BIN)/python -m benchmarks $(BENCH)

# Pins the newest versions that pyproject.toml allows.
constraints: | $(BIN)/pip
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --extra dev --no-header --no-annotate \
		--upgrade --output-file constraints.txt pyproject.toml

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install $(PIP_FLAGS) --constraint constraints.txt --editable '.[$*]'
	@touch $@

$(PEERS)/installed: benchmarks/peers.txt constraints.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install "$$(grep '^torch==' constraints.txt)" --requirement benchmarks/peers.txt
	@touch $@
