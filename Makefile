PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: install demo test lint docs bench gpu-check gpu-report

install: $(VENV)/core

demo: $(VENV)/core
	$(BIN)/scratchnet demo

# A file's tests stay on one worker, because they share fixtures that train models.
test: $(VENV)/test
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile $(PYTEST_OPTIONS)

lint: $(VENV)/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# pdoc imports every module, so it needs the extras that they import.
docs: $(VENV)/docs $(VENV)/video $(VENV)/onnx $(VENV)/ray
	$(BIN)/python docs/build_reference.py

bench: $(VENV)/peers $(VENV)/video $(VENV)/bench
	$(BIN)/pip install --quiet --no-deps trackers  # it asks for a second OpenCV, with windows
	$(BIN)/python -m benches

# These install nothing: $(PYTHON) needs CuPy, our other dependencies, pytest and hypothesis.
GTSRB ?= gtsrb
UNINSTALLED = PYTHONPATH="$(CURDIR)/build/packages:$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)

gpu-check: build/packages
	$(UNINSTALLED) -m benches.gpu.check --data "$(GTSRB)" $(OPTIONS)

gpu-report: build/packages
	$(UNINSTALLED) -m benches.gpu.report --data "$(GTSRB)" $(OPTIONS)

# The import names that an installation would give these directories.
build/packages:
	mkdir -p $@
	ln -s ../../apps $@/scratchnet_apps
	ln -s ../../kernels $@/scratchnet_kernels

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	touch $@

# Each of these is an extra in pyproject.toml.
$(addprefix $(VENV)/,test lint docs peers nvrtc video onnx ray bench): pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$(@F)]"
	touch $@
