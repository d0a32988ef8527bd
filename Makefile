PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc torch_ext -type f)
INSTALLED := .venv/.prelayer-installed

.PHONY: demo test stress lint format bench clean

demo: $(INSTALLED)
	$(BIN)/prelayer generate

test: $(INSTALLED)
	$(BIN)/python -m pytest

stress: $(INSTALLED)
	PRELAYER_STRESS=1 $(BIN)/python -m pytest tests/test_stress_*.py tests/test_fuzz_*.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks

clean:
	rm -rf .venv build python/*.egg-info python/prelayer/*.so

$(INSTALLED): pyproject.toml setup.py $(NATIVE)
	sh scripts/make_venv.sh $(PYTHON)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
