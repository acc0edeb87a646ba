PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers
LOWEST := .venv-lowest
LINKS := .venv/links
BENCH := step
PORT := 8000
# For two cores. Tests spend much of their time waiting for brokers, servers and timers.
WORKERS := 4
PYTEST := $(BIN)/pytest --dist loadfile --no-loadscope-reorder

# uv compiles nothing as it installs. Python must be free to keep its bytecode, or each process compiles torch anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test lint lowest image-test bench constraints

# `make demo MARKET=1` has the server choose the ads.
demo: .venv/demo.installed
	@$(BIN)/onnstream demo --port $(PORT)$(if $(filter-out 0,$(MARKET)), --market)

# tests/conftest.py says what is slow. A test that this lists as taking over two seconds wants the marker too.
quick: .venv/dev.installed
	ONNSTREAM_DATA= $(PYTEST) -n 2 -m "not slow" -rfE --durations 0 --durations-min 2

test: .venv/dev.installed
	$(PYTEST) -n $(WORKERS)

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@rm -rf $(LINKS)/onnstream && mkdir -p $(LINKS)/onnstream
	@ln -s $(abspath $(wildcard onnstream/*.py) model stream service) $(LINKS)/onnstream
	cd $(LINKS) && $(abspath $(BIN))/mypy --config-file $(CURDIR)/pyproject.toml
	cd $(LINKS) && $(abspath $(BIN))/lint-imports $(CURDIR)/pyproject.toml

# Trains and serves on the lowest versions that pyproject.toml allows, with every extra. Schemathesis needs newer ones.
lowest: $(LOWEST)/installed
	NUMBA_CACHE_DIR=$(CURDIR)/$(LOWEST)/kernels $(LOWEST)/bin/pytest -k "not schemathesis" \
		tests/system/test_serving.py tests/system/test_demo.py tests/service/test_cli.py \
		tests/service/training/test_train.py tests/service/http/test_api.py tests/service/http/test_connections.py \
		tests/service/http/test_reference.py tests/stream/files tests/stream/formats tests/stream/store \
		tests/model/export tests/service/exporting tests/service/library

# Builds the image with buildah, and has it learn and serve under podman. Needs root: see docs/deployment.md.
image-test: .venv/dev.installed
	$(BIN)/python -m tests.docker.image

# Measures, and rewrites the tables in docs/benchmarks.md, which lists the other names. Needs ONNSTREAM_DATA.
bench: .venv/dev.installed $(PEERS)/installed
	$(BIN)/python -m benchmarks $(BENCH)

# Pins the newest versions that pyproject.toml allows.
constraints: | .venv/bin/uv
	.venv/bin/uv pip compile --quiet --universal --python-version 3.11 --extra dev --no-header --no-annotate \
		--upgrade --output-file constraints.txt pyproject.toml

.venv/bin/uv:
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --constraint constraints.txt uv

.venv/%.installed: pyproject.toml constraints.txt | .venv/bin/uv
	.venv/bin/uv pip install --python .venv --constraint constraints.txt --editable '.[$*]'
	@touch $@

$(LOWEST)/installed: pyproject.toml | .venv/bin/uv
	$(PYTHON) -m venv --clear --without-pip $(LOWEST)
	.venv/bin/uv pip compile --quiet --python $(LOWEST) --resolution lowest-direct \
		--extra avro --extra demo --extra onnx --extra protobuf --extra s3 --output-file $(LOWEST)/versions.txt pyproject.toml
	.venv/bin/uv pip install --python $(LOWEST) --constraint $(LOWEST)/versions.txt --editable '.[dev]'
	@touch $@

$(PEERS)/installed: benchmarks/peers.txt constraints.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install "$$(grep '^torch==' constraints.txt)" --requirement benchmarks/peers.txt
	@touch $@
