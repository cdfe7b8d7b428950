# `make` leaves the product in build/. The README describes the other targets.

export CARGO ?= cargo
TARGET := $(or $(CARGO_TARGET_DIR),target)/$(CARGO_BUILD_TARGET)/release
LIBRARY := build/lib/libnccl-net-braid.so
FABRIC := build/soft-fabric
REAL_NCCL := build/real-nccl
# One for each table that has a wheel, and two for v10, whose releases differ.
NCCL_RELEASES := 2.18.3 2.19.3 2.21.5 2.25.1 2.26.2 2.27.7 2.29.7 2.32.3
PYTHON_TESTS := python3 -B -m unittest discover -q -s tests-gpu

# Renaming never disturbs a process that has the old file loaded.
place = mkdir -p $(dir $(2)) && cp $(1) $(2).new && mv -f $(2).new $(2)

.PHONY: all install uninstall dist soft-fabric real-nccl packages demo test test-unit test-tools test-mpi test-nccl \
	test-dist test-valgrind test-rdma test-aarch64 test-gpu soak fuzz compare lint clean
.NOTPARALLEL:

all:
	@ci/packaging/build build

# Under sudo, or without cargo, it installs what `make` has left.
install: $(if $(SUDO_USER),,$(if $(shell command -v $(firstword $(CARGO))),all))
	@ci/packaging/install build

uninstall:
	@ci/packaging/install --remove

dist:
	ci/packaging/dist $(FORMS)

soft-fabric:
	@ci/packaging/check-rust
	$(CARGO) build --release --locked -p braid-soft-fabric -p braid-soft-fabric-verbs
	@$(call place,$(TARGET)/libsoft_fabric.so,$(FABRIC)/libibverbs.so.1)
	@for name in libibverbs.so libmlx5.so libmlx5.so.1; do ln -sf libibverbs.so.1 $(FABRIC)/$$name; done
	@$(call place,$(TARGET)/soft-fabric,$(FABRIC)/soft-fabric)

# One library is the CUDA runtime, the driver and NVML.
real-nccl:
	@ci/packaging/check-rust
	$(CARGO) build --release --locked -p braid-stand-in-gpu -p braid-real-nccl
	@$(call place,$(TARGET)/libstand_in_gpu.so,$(REAL_NCCL)/gpu/libcudart.so)
	@for name in libcuda.so libcuda.so.1 libnvidia-ml.so.1; do ln -sf libcudart.so $(REAL_NCCL)/gpu/$$name; done
	@$(call place,$(TARGET)/nccl-job,$(REAL_NCCL)/nccl-job)

# Both run, so that everything missing is named at once.
packages:
	@ci/install-packages; status=$$?; ci/packaging/check-rust && exit $$status

# Real NCCL comes last, where it stays on the screen.
demo: all soft-fabric real-nccl
	@echo; echo "The built library on this machine's default transport:"
	build/bin/braid bench --plugin $(LIBRARY) --check
	@echo; echo "A soft fabric with paths of 240, 240, 240 and 60 MB/s:"
	NCCL_BRAID_TRANSPORT=verbs $(FABRIC)/soft-fabric run --paths 240,240,240,60 --lib-dir $(FABRIC) -- \
		build/bin/braid bench --plugin $(LIBRARY) --policy even,cast,adaptive \
		--min-size 512K --max-size 512K --duration 1s --html build/demo.html
	@echo "build/demo.html has the plots."; echo
	@if RELEASES=$(lastword $(NCCL_RELEASES)) ci/install-peers; then $(REAL_NCCL)/nccl-job demo; \
	else echo; echo "NCCL could not be downloaded, so there is no real job to show: only the benchmark above."; fi

# One cargo command for both suites, since apart they need different builds of the same crates.
test: test-tools real-nccl
	ci/install-peers
	$(CARGO) test --locked --workspace
	$(PYTHON_TESTS)

test-unit: test-tools
	$(CARGO) test --locked --workspace --exclude braid-tests-mpi --exclude braid-real-nccl
	$(PYTHON_TESTS)

test-tools: packages all soft-fabric
	ci/install-gpu-headers
	ci/install-promtool

test-mpi: packages all soft-fabric
	ci/install-peers
	$(CARGO) test --locked -p braid-tests-mpi

test-nccl: packages all soft-fabric real-nccl
	RELEASES="$(NCCL_RELEASES)" ci/install-peers
	$(CARGO) test --locked -p braid-real-nccl --test matrix -- --include-ignored --test-threads 1 $(CASES)

test-dist: packages
	ci/install-peers
	ci/test-dist $(FORMS)

test-valgrind: packages all soft-fabric
	BRAID_TEST_VALGRIND=1 $(CARGO) test --locked -p braid-tests-mpi conformance:: -- $(CASES)

test-rdma: packages all soft-fabric
	ci/test-rdma $(PART)

test-aarch64:
	ci/as-aarch64 make dist all soft-fabric
	ci/as-aarch64 ci/test-emulated

test-gpu: all real-nccl
	$(or $(PYTHON),python3) tests-gpu/run.py

soak: all soft-fabric
	$(CARGO) run --release --locked -p braid-faults --bin soak -- $(SOAK)

fuzz:
	ci/fuzz $(FUZZ)

compare: packages all soft-fabric real-nccl
	ci/install-peers
	$(CARGO) run --release --locked -p braid-compare -- $(ROWS)

lint: packages
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets --features braid-fuzz/driver -- -D warnings
	$(CARGO) clippy --locked -p braid-plugin -- -D warnings
	shellcheck .ci/run $$(grep -rl '^#!.*sh' ci)
	ci/lint-python
	ci/check-licences
	ci/cargo-aarch64 check --locked -p braid-plugin -p braid-cli --target-dir $(or $(CARGO_TARGET_DIR),target)/aarch64-check || \
		{ [ $$? = 3 ] && ci/skip "the type check for aarch64" "add that target with rustup, or install micromamba"; }

clean:
	$(CARGO) clean
	rm -rf build
