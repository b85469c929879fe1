# Each target installs the system packages that it needs.
#
#   make test ONLY=main_job    only the tests or benchmarks with that word in their names

export PATH := $(PATH):$(HOME)/.cargo/bin
# MPICH may be installed too, and own the plain name.
ifneq ($(wildcard /usr/bin/mpicc.openmpi),)
export MPICC ?= mpicc.openmpi
endif

RELEASE := $(or $(CARGO_TARGET_DIR),target)/release
SOAK_ROUNDS ?= 10
MOUNT_TESTS := cargo test --workspace --test mounts
# Has cargo start the test program through a rig.
inside = --config "target.'cfg(unix)'.runner = '$(CURDIR)/scripts/$(1)'"

.PHONY: build demo test lint test-nfs test-gluster bench soak debug-build
.NOTPARALLEL:

build: deps-build
	cargo build --release --workspace

demo: build
	scripts/demo.sh $(RELEASE)/plait

# The tests on real mounts run the programs that this builds.
debug-build: deps-test
	cargo build --workspace

test: debug-build
	cargo test --workspace --no-fail-fast -- $(ONLY)

lint: deps-lint
	scripts/lint.sh

test-nfs: deps-nfs debug-build
	$(MOUNT_TESTS) $(call inside,with-nfs.sh) -- --test-threads 1 $(or $(ONLY),main_job)

test-gluster: deps-gluster debug-build
	$(MOUNT_TESTS) $(call inside,with-gluster.sh) -- --test-threads 1 $(or $(ONLY),main_job)

bench: deps-bench build
	scripts/with-gluster.sh --strict $(RELEASE)/plait-bench $(ONLY)

soak: test test-gluster test-nfs
	for round in $$(seq $(SOAK_ROUNDS)); do $(MOUNT_TESTS) -- $(ONLY) || exit; done

deps-%:
	@scripts/install-deps.sh $*
