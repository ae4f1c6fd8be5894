# Each target sets up what it needs in .venv. Only Python 3.14 or later, make and a C compiler are assumed.
# Python 3.14 comes first, because ONNX Runtime and LiteRT have no build for 3.15. Each command is also tried from /,
# because here pyenv follows .python-version, and fails if that version is not installed.
PYTHON ?= $(or $(shell for command in python3.14 python3 python3.15; do for directory in . /; do \
	(cd $$directory && $$command -c 'import sys; assert sys.version_info >= (3, 14); print(sys.executable)') \
	2>/dev/null && exit; done; done),$(error Python 3.14 or later is not on PATH; install it, or set PYTHON))
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml setup.py $(shell find nntrainer_cli -name '*.[ch]')

.PHONY: train test test-slow lint install clean

train: install
	$(BIN)/nntrainer train configs/fashion_cnn.ini

test: .venv/has-test
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --quiet

test-slow: .venv/has-test
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --quiet -m 'slow and not opencl and not peers'

lint: .venv/has-lint .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m tools.generate_reference --check

# Compiled ahead, the package starts quickly even where Python may not write bytecode.
install: .venv/has-package
	@$(BIN)/python -m compileall -q nntrainer_cli

$(BIN)/python:
	"$(PYTHON)" -m venv .venv

.venv/has-package: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	@touch $@

# The packages of one extra, without building ours again.
.venv/has-%: pyproject.toml | install
	$(BIN)/python -c "import tomllib; \
		print(*tomllib.load(open('$<', 'rb'))['project']['optional-dependencies']['$*'], sep='\n')" >$@.txt
	$(BIN)/pip install --quiet --requirement $@.txt
	@touch $@

clean:
	rm -rf .venv .venv-peers build *.egg-info
	find nntrainer_cli -name '*.so' -delete
