PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
LOWEST ?= $(VENV)/lowest
# Only the modules that get imported are compiled, and they must be kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo serve test test-slow test-manual test-page test-r test-catalogue test-histories test-all test-lowest test-install lint docs limits benchmark calibration

demo: $(VENV)/.installed
	$(BIN)/jointfit demo

serve: $(VENV)/.installed-serve
	$(BIN)/jointfit demo --quiet --out $(VENV)/pbc.nc
	$(BIN)/jointfit serve $(VENV)/pbc.nc

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist loadfile -q

test-slow: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -q -m slow -k "not for_r"

test-manual: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -q -m slow tests/api/test_manual.py -k examples

test-page: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -q -m slow tests/serve

test-r: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -q -m slow tests/api/test_manual.py -k for_r

test-catalogue: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -q -m slow tests/api/test_catalogue.py

test-histories: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -q -m slow tests/api/test_histories.py \
		tests/predict/test_futures.py

test-all: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -q -m ""

# The test tools come second, so that they cannot lift a dependency above its lower bound.
test-lowest: $(VENV)/.installed-dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip compile --quiet --python $(LOWEST) --resolution lowest-direct --extra all \
		pyproject.toml > $(LOWEST)/versions.txt
	$(BIN)/uv pip install --quiet --python $(LOWEST) --constraints $(LOWEST)/versions.txt \
		--editable '.[all]' hypothesis polars pytest scikit-survival statsmodels
	$(LOWEST)/bin/python -m pytest -q tests/data tests/assess/test_validation.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed-dev
	$(BIN)/mkdocs build --strict --quiet

test-install: $(VENV)/.installed
	$(BIN)/python -m studies.install

limits: $(VENV)/.installed
	$(BIN)/python -m studies.limits

benchmark: $(VENV)/.installed-benchmark
	$(BIN)/python -m benchmarks.run
	$(BIN)/python -m benchmarks.calls
	$(BIN)/python -m benchmarks.power
	$(BIN)/python -m benchmarks.serving

calibration: $(VENV)/.installed
	$(BIN)/python -m studies.run

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable '.[$*]'
	touch $@ $(VENV)/.installed
