# Every target does its own set-up. docs/testing.md has the details.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install -q --disable-pip-version-check

.PHONY: demo test lint fixtures dev

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: dev fixtures
	tests/run

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	for platform in linux darwin win32; do $(BIN)/mypy --platform $$platform || exit; done
	$(BIN)/lint-imports

dev: .venv/installed-dev

fixtures: $(patsubst tests/%.c,build/%,$(wildcard tests/fixtures/*.c))

# Static, so that one binary serves the host, both guests and an empty bubblewrap view.
build/fixtures/%: tests/fixtures/%.c
	mkdir -p $(@D)
	$(CC) -O1 -Wall -Wextra -Werror -static -s -pthread -o $@.$$$$ $< && mv $@.$$$$ $@

$(BIN)/pip:
	$(PYTHON) -c 'import ensurepip' 2>/dev/null || tests/apt-install python3-venv
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(PIP) -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	tests/apt-install bubblewrap gcc git iproute2 libc6-dev libsystemd-dev nodejs pkg-config procps prometheus \
		python3-dev python3-venv
	$(PIP) -e '.[dev,ray,systemd]'
	touch $@ .venv/installed
