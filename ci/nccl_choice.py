"""Prints the transport that a libnccl.so picks for one communicator, and then for a second.

NCCL's loader is not exported, but NVIDIA's wheels keep their symbol tables, and it needs no GPU.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import subprocess
import sys

WORD = 8
# Larger than the communicator of any release.
COMMUNICATOR_SIZE = 4 << 20


def transport_of(communicator: bytes) -> str:
    """Its layout differs by release, but one word points to a table, which starts with a name."""
    with open("/proc/self/mem", "rb") as memory:
        for word in filter(None, memoryview(communicator).cast("Q")):
            with contextlib.suppress(OSError, OverflowError):
                name = int.from_bytes(os.pread(memory.fileno(), WORD, word), sys.byteorder)
                text = os.pread(memory.fileno(), WORD, name).partition(b"\0")[0]
                if text in (b"braid", b"IB", b"Socket"):
                    return text.decode()
    return "none"


def main(path: str) -> None:
    symbols = subprocess.check_output(["nm", "-p", "--defined-only", path], text=True)
    offsets = {line.split()[-1]: int(line.split()[0], 16) for line in symbols.splitlines()}
    exported = ctypes.cast(ctypes.CDLL(path).ncclGetVersion, ctypes.c_void_p).value or 0
    base = exported - offsets["ncclGetVersion"]

    def call_if_present(name: str, communicator: ctypes.Array[ctypes.c_char] | None) -> None:
        symbol = f"_Z{len(name)}{name}{'v' if communicator is None else 'P8ncclComm'}"
        if symbol in offsets:
            function = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(base + offsets[symbol])
            if status := function(communicator):
                sys.exit(f"{name} failed with {status}")

    call_if_present("ncclNetPluginInit", None)
    transports = []
    for _ in range(2):
        communicator = ctypes.create_string_buffer(COMMUNICATOR_SIZE)
        for name in ("ncclNetPluginLoad", "ncclNetInit"):
            call_if_present(name, communicator)
        transports.append(transport_of(communicator.raw))
        for name in ("ncclNetFinalize", "ncclNetPluginUnload"):
            call_if_present(name, communicator)
    print(*transports)


if __name__ == "__main__":
    main(sys.argv[1])
