"""braid, a network plugin for NCCL and RCCL: the library and the `braid` command."""

from pathlib import Path


def library_path() -> str:
    """The full path of the library, as NCCL_NET_PLUGIN takes it."""
    return str(Path(__file__).resolve().parent / "lib/braid/libnccl-net-braid.so")
