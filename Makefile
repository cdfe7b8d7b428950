# `make` leaves the product in build/. The README describes the other targets.

CARGO ?= cargo
TARGET := $(or $(CARGO_TARGET_DIR),target)/release
LIBRARY := build/lib/libnccl-net-braid.so
FABRIC := build/soft-fabric

# Renaming never disturbs a process that has the old file loaded.
place = mkdir -p $(dir $(2)) && cp $(1) $(2).new && mv -f $(2).new $(2)

.PHONY: all library soft-fabric test test-mpi test-rdma packages compare demo clean

all: library soft-fabric

library:
	$(CARGO) build --release --locked -p braid-plugin
	@$(call place,$(TARGET)/libbraid_plugin.so,$(LIBRARY))
	@ln -sf $(notdir $(LIBRARY)) build/lib/librccl-net-braid.so
	@$(call place,plugin-abi/include/braid_inspect.h,build/include/braid_inspect.h)

soft-fabric:
	$(CARGO) build --release --locked -p braid-soft-fabric -p braid-soft-fabric-verbs
	@$(call place,$(TARGET)/libsoft_fabric.so,$(FABRIC)/libibverbs.so.1)
	@ln -sf libibverbs.so.1 $(FABRIC)/libibverbs.so
	@$(call place,$(TARGET)/soft-fabric,$(FABRIC)/soft-fabric)

clean:
	$(CARGO) clean
	rm -rf build
