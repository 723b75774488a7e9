PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
OLD = $(VENV)-old-stack
SITE = 'import sysconfig; print(sysconfig.get_path("purelib"))'

.PHONY: demo test lint

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

# Colab's notebook packages, in front of everything else in the main environment.
$(OLD)/.done: tests/old-stack.txt | $(VENV)/.dev
	$(BIN)/python -m venv --clear $(OLD)
	$(OLD)/bin/pip install -q -r tests/old-stack.txt
	echo "import site; site.addsitedir('$$($(BIN)/python -c $(SITE))')" \
		> "$$($(OLD)/bin/python -c $(SITE))/main.pth"
	touch $@

demo: $(VENV)/.base
	$(BIN)/streamkit demo $(ARCHIVE)

test: $(VENV)/.dev $(OLD)/.done
	STREAMKIT_OLD_STACK=$(OLD)/bin/python $(BIN)/pytest -q -n 2 --dist loadfile

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
