"""Puts the library and the command into the wheel, building them unless ci/packaging/dist has."""

from __future__ import annotations

import os
import platform
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Hook(BuildHookInterface):  # type: ignore[misc]  # hatchling is there only during a build
    def initialize(self, _version: str, build_data: dict[str, Any]) -> None:
        self.work = tempfile.TemporaryDirectory()
        prefix = Path(self.work.name, "prefix")
        tree = os.environ.get("BRAID_WHEEL_TREE")
        if not tree:
            tree = str(Path(self.work.name, "tree"))
            self.run_script("build", tree)
        self.run_script("install", tree, PREFIX=str(prefix), DESTDIR="", LIBDIR="")

        # Inside the package, the command finds the library however pip places its scripts.
        for part in ("bin", "lib/braid", "include"):
            build_data["force_include"][str(prefix / part)] = f"braid_net/{part}"
        build_data["shared_data"][str(prefix / "share")] = "share"
        build_data["pure_python"] = False
        target = os.environ.get("BRAID_WHEEL_PLATFORM", f"linux_{platform.machine()}")
        build_data["tag"] = f"py3-none-{target}"

    def finalize(self, _version: str, _build_data: dict[str, Any], _wheel: str) -> None:
        self.work.cleanup()

    def run_script(self, name: str, tree: str, **variables: str) -> None:
        script = Path(self.root, "ci", "packaging", name)
        if subprocess.call([script, tree], env={**os.environ, **variables}) != 0:
            raise SystemExit(f"ci/packaging/{name} failed, for the reason above")
