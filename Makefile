# Every target does its own set-up. docs/contributing.md has the details.
PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install -q --disable-pip-version-check
# The rest is the keeper and what talks to it, which Windows never calls.
RUNS_ON_WINDOWS := $(addprefix governor/,_operator/doctor _verdict _policy _text batch _isolation/bubblewrap/diagnosis.py \
	$(addsuffix .py,__init__ config errors _named_pool policy pool result run run_async standalone _windows \
		$(addprefix cli/,__init__ batch doctor flags run) \
		$(addprefix _client/,arguments handle output settings) $(addprefix _pool/,admission capacity private_queue request)))

QUICK := tests/unit tests/release tests/test_docs.py tests/images/test_inside.py \
	$(patsubst %,tests/cow/test_%.py,changes git snapshots) \
	$(patsubst %,tests/behaviour/test_%.py,bad_input command contract defaults isolation one_verdict pools shell streams)

.PHONY: bench demo test lint fixtures dev

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: dev fixtures $(if $(shell command -v micromamba),buildah)
	tests/run host

.PHONY: test-environments test-kernels
test-environments: dev fixtures buildah
	tests/run environments

GUESTS ?= trixie bookworm

test-kernels: dev fixtures
	tests/run kernels $(GUESTS)

.PHONY: quick
quick: dev fixtures
	$(BIN)/python -m pytest -q -n auto -m 'not kernel' $(QUICK)

bench: dev fixtures debian
	benchmarks/run $(PARTS)

.PHONY: soak
soak: dev fixtures
	tests/soak/run $(SOAK)

.PHONY: toolchains toolchains-quick old-bubblewrap
toolchains: dev fixtures
	tests/toolchains/run

toolchains-quick: dev fixtures
	tests/toolchains/run quick

old-bubblewrap: dev fixtures
	tests/old-bubblewrap

AGENTS ?= claude codex gemini opencode

.PHONY: agents
agents: dev fixtures
	tests/agents/run $(AGENTS)

.PHONY: hosts
hosts: dev fixtures
	tests/hosts/run $(PARTS)

lint: dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --platform linux
	$(BIN)/mypy --platform darwin --exclude governor/_network/proxy
	$(BIN)/mypy --platform win32 --follow-imports=silent $(RUNS_ON_WINDOWS)
	$(BIN)/lint-imports

dev: .venv/installed-dev

fixtures: $(patsubst tests/%.c,build/%,$(wildcard tests/fixtures/*.c)) build/fixtures/busybox

build/fixtures/busybox:
	tests/apt-install busybox-static
	install -D /bin/busybox $@

.PHONY: debian
debian: build/images/made

build/images/made: tests/images/fetch | .venv/installed-dev
	tests/images/fetch

# Static, so that one binary serves the host, both guests and an empty bubblewrap view.
build/fixtures/%: tests/fixtures/%.c
	mkdir -p $(@D)
	$(CC) -O1 -Wall -Wextra -Werror -static -s -pthread -o $@.$$$$ $< && mv $@.$$$$ $@

# A venv of their own: they take 800 MB, and the other tests show that Governor needs none of them.
.PHONY: frameworks
frameworks: build/frameworks/installed

build/frameworks/installed: pyproject.toml tests/frameworks/requirements.txt | .venv/installed-dev
	$(BIN)/uv venv -q --allow-existing --python $(BIN)/python $(@D)
	$(BIN)/uv pip install -q --python $(@D)/bin/python -r tests/frameworks/requirements.txt \
		-e '.[inspect,pydantic-ai,deepagents,mini-swe-agent,mcp]'
	touch $@

# Harbor needs Python 3.12. Where uv finds none, conda-forge has one.
.PHONY: harbor
harbor: build/harbor/installed

build/harbor/installed: pyproject.toml tests/harbor/requirements.txt | .venv/installed-dev
	PYENV_VERSION=3.12 $(BIN)/uv venv -q --allow-existing --no-python-downloads --python '>=3.12' $(@D) || \
		micromamba create -qy -p $(CURDIR)/$(@D) -c conda-forge python=3.12
	$(BIN)/uv pip install -q --python $(@D)/bin/python -r tests/harbor/requirements.txt -e '.[harbor]'
	touch $@

# conda-forge's Python lacks names that others have. tests/conda/run tries every feature on it.
CONDA_PYTHON ?= 3.12.3

.PHONY: conda
conda: build/conda/installed-$(CONDA_PYTHON)

build/conda/installed-%: pyproject.toml tests/harbor/requirements.txt | .venv/installed-dev micromamba
	rm -rf $(@D)
	micromamba create -qy -p $(CURDIR)/$(@D) -c conda-forge python=$*
	$(BIN)/uv pip install -q --python $(@D)/bin/python -r tests/harbor/requirements.txt trustme websockets \
		-e '.[harbor,secrets]'
	touch $@

# Builds are tested with Debian's buildah, and with this newer one.
.PHONY: buildah
buildah: build/buildah/installed

build/buildah/installed: | micromamba
	rm -rf $(@D)
	micromamba create -qy -p $(CURDIR)/$(@D) -c conda-forge buildah=1.43
	touch $@

# Docker's own clients, for the engine's tests. conda-forge's Compose 5 reports no version, which Inspect refuses.
.PHONY: docker-clients
docker-clients: build/docker/installed

build/docker/installed: | micromamba
	rm -rf $(@D)
	micromamba create -qy -p $(CURDIR)/$(@D) -c conda-forge docker-cli docker-compose=2
	touch $@

.PHONY: conformance harnesses
conformance: dev fixtures
	tests/conformance/run

harnesses: fixtures docker-clients build/harnesses/installed build/harness-image/made
	tests/harnesses/run

build/harnesses/installed: pyproject.toml tests/harnesses/requirements.txt | build/harbor/installed
	$(BIN)/uv venv -q --allow-existing --python build/harbor/bin/python $(@D)
	$(BIN)/uv pip install -q --python $(@D)/bin/python -r tests/harnesses/requirements.txt -e '.[docker]'
	touch $@

build/harness-image/made: tests/harnesses/make-image tests/harnesses/requirements.txt | .venv/installed-dev
	tests/harnesses/make-image

build/docker-py/installed: pyproject.toml | .venv/installed-dev
	$(BIN)/uv venv -q --allow-existing --python $(BIN)/python $(@D)
	$(BIN)/uv pip install -q --python $(@D)/bin/python 'docker[ssh,websockets]' pytest pytest-timeout -e '.[docker]'
	touch $@

.PHONY: micromamba
micromamba:
	@command -v micromamba >/dev/null || { echo "The tests with conda-forge's programs need micromamba on PATH." \
		"Install it as https://mamba.readthedocs.io describes, and run this again." >&2; exit 1; }

$(BIN)/pip:
	$(PYTHON) -c 'import ensurepip' 2>/dev/null || tests/apt-install python3-venv
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(PIP) -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	tests/apt-install apache2-utils apt-utils bubblewrap buildah curl debian-archive-keyring default-jdk-headless \
		docker-registry gcc gdb git iproute2 iputils-ping libc6-dev libseccomp2 libsystemd-dev mmdebstrap nodejs openssh-client \
		pkg-config procps prometheus python3-dev python3-venv skopeo strace uidmap wget zstd
	$(PIP) -e '.[dev,ray,systemd]'
	touch $@ .venv/installed
