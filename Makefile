# `make help` lists the targets. Each installs what it needs first.

TOOLS := target/venv/bin
CACHE := $(or $(FORKLING_CACHE),$(or $(XDG_CACHE_HOME),$(HOME)/.cache)/forkling)
# Tracked or not, but nothing that Git ignores.
sources = $(wildcard $(shell git ls-files --cached --others --exclude-standard -- $(1)))
PYTHON_SOURCES = $(call sources,'*.py' ':!:tests/*' ':!:*/tests/*')
CRATE_ROOTS = $(call sources,'*src/lib.rs' '*src/main.rs')
SHELL_SOURCES = $(call sources,'*.sh' .ci/run packaging/post* packaging/prerm)

.PHONY: help bench deb image wheel demo setup check test test-quick test-all test-long test-hosts test-cluster test-build test-lint test-disks lint format deps lint-deps

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-12s %s\n", $$1, $$2 }' Makefile

# An optimised build would take twice as long. The disk is built meanwhile, and if that fails the demo says why.
demo: deps ## Pause, resume and fork a sandbox that holds a dataframe (FILE=data.csv for your own)
	cargo build --locked --package forkling-image --example prefetch
	target/debug/examples/prefetch "$(CACHE)" >/dev/null 2>&1 & cargo build --locked
	target/debug/forkling demo $(if $(FILE),"$(FILE)")

setup: deps ## Build Forkling, the guest kernel and the default templates
	cargo build --release --locked
	target/release/forkling setup

bench: deps ## Measure resume, fork and pause (FIRECRACKER=path to compare with it, ARGS= for more flags)
	cargo build --release --locked
	PATH="$$PATH:$(CURDIR)/target/minio/bin" target/release/forkling bench $(if $(FIRECRACKER),--firecracker "$(FIRECRACKER)") $(ARGS)

deb: deps ## Build a Debian package in target/
	cargo build --release --locked
	scripts/package.sh target/release/forkling target

image: TEMPLATES = base $(if $(EMULATED),,code-interpreter-v1)
image: ## Build a container image in target/ (TEMPLATES=names for its disks, EMULATED=1 for nodes without KVM)
	@scripts/install-deps.sh --image
	cargo build --release --locked
	target/release/forkling setup --cache-only $(TEMPLATES)
	scripts/image.sh $(if $(EMULATED),--emulated) target/release/forkling target $(TEMPLATES)

wheel: ## Build the Python package's wheel in target/
	python3 -m pip wheel --no-deps --wheel-dir target ./python

test: test-build ## Run all but the slow tests, Linux guests included
	scripts/test.sh main

check: test-build ## Run the linters and the same tests, as CI does
	$(MAKE) --no-print-directory --jobs=2 test-lint test-disks
	scripts/test.sh main

test-quick: lint-deps ## Run the unit tests and the import check, with no guest
	$(TOOLS)/python scripts/check_imports.py $(CRATE_ROOTS)
	cargo test --workspace --locked --quiet --lib --bins

test-all: test-build ## Run the slow tests too, in their short forms (ONLY=text)
	scripts/test.sh short "$(ONLY)"

test-long: test-build ## Run every test in its long form (ONLY=text for those with it in their names)
	scripts/test.sh long "$(ONLY)"

test-hosts: ## Test on emulated Intel and AMD hosts with Debian's kernels, and the package under systemd (ONLY=text)
	@scripts/install-deps.sh --hosts
	cargo build --release --locked
	$(TOOLS)/python -m pytest -v tests/hosts $(if $(ONLY),-k "$(ONLY)")

test-cluster: ## Test the image and the Helm chart on real Kubernetes, as root (ONLY=text)
	@scripts/install-deps.sh --cluster
	cargo build --locked
	target/debug/forkling setup --cache-only base
	FORKLING_PROGRAM=target/debug/forkling tests/cluster/run.sh $(if $(ONLY),-k "$(ONLY)")

test-build: lint-deps
	cargo test --workspace --locked --no-run
	$(TOOLS)/python -m pytest -q -p no:cacheprovider -p no:asyncio scripts/tests

# The linters take the processor time that the kernel and the disks leave.
test-disks:
	MAKEFLAGS= target/debug/forkling setup --cache-only

test-lint:
	MAKEFLAGS= nice -n 19 $(MAKE) --no-print-directory lint

lint: lint-deps ## Check formatting, imports and docs, and run clippy, ruff, mypy, Biome, tsc and shellcheck
	cargo fmt --all --check
	rustfmt --check --edition 2024 guest-kernel/probe/main.rs agent/openssl-provider/lib.rs
	cargo clippy --workspace --all-targets --locked -- -D warnings
	$(TOOLS)/python scripts/check_imports.py $(CRATE_ROOTS)
	RUSTDOCFLAGS=-Dwarnings cargo doc --workspace --lib --no-deps --locked
	cargo fmt --manifest-path fuzz/Cargo.toml --check
	cargo clippy --manifest-path fuzz/Cargo.toml --target-dir target --locked -- -D warnings
	$(TOOLS)/ruff check
	$(TOOLS)/ruff format --check
	$(TOOLS)/mypy --strict $(PYTHON_SOURCES)
	cd ui && PATH="$(CURDIR)/$(TOOLS):$$PATH" && npx --no biome ci --error-on-warnings && npx --no tsc
	shellcheck $(SHELL_SOURCES)

format: lint-deps ## Format the Rust, Python and TypeScript sources
	cargo fmt --all
	rustfmt --edition 2024 guest-kernel/probe/main.rs agent/openssl-provider/lib.rs
	$(TOOLS)/ruff format
	cd ui && PATH="$(CURDIR)/$(TOOLS):$$PATH" && npx --no biome format --write

deps:
	@scripts/install-deps.sh

lint-deps:
	@scripts/install-deps.sh --lint
