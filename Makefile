# Each target installs the system packages that it needs.
#
#   make test ONLY=main_job    only the tests or benchmarks with that word in their names
#   make test-nfs NFS_VERSION=3 NFS_OPTIONS=nocto    another protocol version, or more mount options
#   make package CROSS=aarch64    a tarball for another machine; see packaging/compile.sh

export PATH := $(PATH):$(HOME)/.cargo/bin
# MPICH may be installed too, and own the plain name.
ifneq ($(wildcard /usr/bin/mpicc.openmpi),)
export MPICC ?= mpicc.openmpi
endif

TARGET := $(or $(CARGO_TARGET_DIR),target)
RELEASE := $(TARGET)/release
SUITES ?= mounts faults
SOAK_ROUNDS ?= 10
SOAK_SEEDS ?= 200000
FUZZ_SECONDS ?= 600
NFS_VERSION ?= 4.2
NFS_RIG := with-nfs.sh --nfs-version $(NFS_VERSION) $(if $(NFS_OPTIONS),--options $(NFS_OPTIONS))
# Every debug build selects the whole workspace with its tests. Any other choice gives the
# dependencies other features, and so compiles them again.
TEST := cargo test --workspace
MOUNT_TESTS := $(TEST) $(addprefix --test ,$(SUITES))
SHARED_BACKING_TESTS := --test-threads 1 $(or $(ONLY),eight_writers kills::)
# Has cargo start the test program through a rig.
inside = --config "target.'cfg(unix)'.runner = '$(CURDIR)/scripts/$(1)'"

.PHONY: build demo package test lint test-mpich test-nfs test-rdma test-gluster test-ceph test-slurm test-install test-old-glibc test-mixed test-planted bench bench-docs fuzz seeds soak debug-build
.NOTPARALLEL:

build: deps-build
	cargo build --release --workspace

demo: build
	scripts/demo.sh $(RELEASE)/plait

package: deps-package $(if $(CROSS),build)
	programs=$$(packaging/compile.sh $(TARGET) $(CROSS)) && \
		$(if $(CROSS),PLAIT=$(RELEASE)/plait) packaging/build.sh "$$programs" $(TARGET)/package

# The tests on real mounts run the programs that this builds.
debug-build: deps-test
	cargo build --workspace --all-targets

test: debug-build
	$(TEST) --no-fail-fast -- $(ONLY)

lint: deps-lint
	scripts/lint.sh

test-nfs: deps-nfs debug-build
	$(MOUNT_TESTS) $(call inside,$(NFS_RIG)) -- $(SHARED_BACKING_TESTS)
	$(if $(ONLY),,$(TEST) --test mounts $(call inside,$(NFS_RIG) --root-squash) -- in_place::an_ordinary_user)

test-rdma: deps-rdma debug-build
	$(TEST) --test faults $(call inside,with-rdma.sh) -- --ignored --test-threads 1 rdma::$(ONLY)

test-gluster: deps-gluster debug-build
	$(MOUNT_TESTS) $(call inside,with-gluster.sh) -- $(SHARED_BACKING_TESTS)

test-ceph: deps-ceph debug-build
	$(MOUNT_TESTS) $(call inside,with-ceph.sh) -- $(SHARED_BACKING_TESTS)

# In a directory of its own, since the MPI bindings are built for one library.
test-mpich: deps-mpich
	MPICC=mpicc.mpich cargo build -p plaitfs --target-dir $(TARGET)/mpich
	scripts/try-mpich.sh $(TARGET)/mpich/debug/plait

test-slurm: deps-slurm debug-build
	packaging/build.sh $(TARGET)/debug $(TARGET)/debug/package
	scripts/try-slurm.sh $(TARGET)/debug/package/*.deb $(ONLY)

# The install tests on the release packages, and those that compile with `cargo install`.
test-install: debug-build package
	PLAIT_TEST_PACKAGES=$(abspath $(TARGET))/package $(TEST) --test install -- --include-ignored $(ONLY)

# Needs micromamba.
test-old-glibc: deps-test package
	scripts/try-old-glibc.sh $(TARGET)/package

test-mixed: debug-build
	scripts/try-mixed.sh $(TARGET)/debug/plait $(TARGET)/release-1

test-planted: deps-build
	scripts/try-planted.sh $(TARGET)/planted $(ONLY)

bench: deps-bench build
	$(if $(filter 0,$(shell id -u)),,sudo --preserve-env) $(RELEASE)/plait-bench $(ONLY)

# Carries the last report of `make bench` into the manual.
bench-docs:
	$(RELEASE)/plait-bench --carry docs/internals/benchmarks.md

fuzz: deps-build
	scripts/fuzz.sh $(FUZZ_SECONDS)

seeds: deps-build
	PLAIT_SIM_SEEDS=$(SOAK_SEEDS) cargo test -p plaitfs-engine --profile seeds --test simulation -- --nocapture every_seed

soak: test test-mpich test-gluster test-ceph test-nfs test-rdma test-slurm test-install test-old-glibc test-mixed test-planted fuzz seeds
	$(MAKE) test-nfs NFS_VERSION=3
	$(MAKE) test-nfs NFS_OPTIONS=nocto
	for round in $$(seq $(SOAK_ROUNDS)); do \
		PLAIT_TEST_SEED=$$round $(MOUNT_TESTS) -- $(ONLY) || exit; done

deps-%:
	@scripts/install-deps.sh $*
