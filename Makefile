# `make` leaves the product in build/. The README describes the other targets.

CARGO ?= cargo
TARGET := $(or $(CARGO_TARGET_DIR),target)/release
LIBRARY := build/lib/libnccl-net-braid.so
FABRIC := build/soft-fabric

# Renaming never disturbs a process that has the old file loaded.
place = mkdir -p $(dir $(2)) && cp $(1) $(2).new && mv -f $(2).new $(2)
print = mkdir -p build/share/$(dir $(2)) && build/bin/braid $(1) >build/share/$(2)

.PHONY: all soft-fabric packages demo test test-unit test-mpi test-rdma test-gpu compare lint clean
.NOTPARALLEL:

all:
	$(CARGO) build --release --locked -p braid-plugin -p braid-cli
	@$(call place,$(TARGET)/libbraid_plugin.so,$(LIBRARY))
	@ln -sf $(notdir $(LIBRARY)) build/lib/librccl-net-braid.so
	@$(call place,plugin-abi/include/braid_inspect.h,build/include/braid_inspect.h)
	@$(call place,$(TARGET)/braid,build/bin/braid)
	@$(call print,manual,man/man1/braid.1)
	@$(call print,completions bash,bash-completion/completions/braid)
	@$(call print,completions zsh,zsh/site-functions/_braid)
	@$(call print,completions fish,fish/vendor_completions.d/braid.fish)

soft-fabric:
	$(CARGO) build --release --locked -p braid-soft-fabric -p braid-soft-fabric-verbs
	@$(call place,$(TARGET)/libsoft_fabric.so,$(FABRIC)/libibverbs.so.1)
	@ln -sf libibverbs.so.1 $(FABRIC)/libibverbs.so
	@$(call place,$(TARGET)/soft-fabric,$(FABRIC)/soft-fabric)

packages:
	@ci/install-packages

demo: all soft-fabric
	@echo; echo "The built library on this machine's default transport:"
	build/bin/braid bench --plugin $(LIBRARY) --check
	@echo; echo "A soft fabric with paths of 240, 240, 240 and 60 MB/s:"
	NCCL_BRAID_TRANSPORT=verbs $(FABRIC)/soft-fabric run --paths 240,240,240,60 --lib-dir $(FABRIC) -- \
		build/bin/braid bench --plugin $(LIBRARY) --policy even,cast,adaptive \
		--min-size 512K --max-size 512K --duration 1s --html build/demo.html
	@echo "build/demo.html has the plots."

test: test-unit test-mpi

test-unit: packages all soft-fabric
	ci/install-gpu-headers
	ci/install-promtool
	$(CARGO) test --locked --workspace --exclude braid-tests-mpi
	python3 -B -m unittest discover -q -s tests-gpu

test-mpi: packages all soft-fabric
	ci/install-peers
	$(CARGO) test --locked -p braid-tests-mpi

test-rdma: packages all soft-fabric
	ci/test-rdma $(PART)

test-gpu: all
	$(or $(PYTHON),python3) tests-gpu/run.py

compare: packages all soft-fabric
	ci/install-peers
	$(CARGO) run --release --locked -p braid-compare -- $(ROWS)

lint: packages
	$(CARGO) fmt --all --check
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings
	shellcheck .ci/run $$(grep -l '^#!.*sh' ci/*)
	ci/lint-python

clean:
	$(CARGO) clean
	rm -rf build
