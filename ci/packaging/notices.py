"""Prints the licences of the crates that are linked into the library and the command."""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

LICENCE_FILES = ("LICENSE", "LICENCE", "COPYING", "COPYRIGHT", "NOTICE", "UNLICENSE")


def cargo(arguments: str) -> str:
    command = shlex.split(f"{os.environ.get('CARGO', 'cargo')} {arguments} --locked")
    return subprocess.check_output(command, encoding="utf-8")


def main() -> None:
    linked = cargo("tree -p braid-cli -p braid-plugin --edges normal,no-proc-macro --prefix none")
    names = {" ".join(line.split()[:2]) for line in linked.splitlines()}
    metadata = json.loads(cargo("metadata --format-version 1 --filter-platform host-tuple"))
    lines = ["braid contains Rust's standard library (MIT OR Apache-2.0) and these crates.", ""]
    users_by_text: dict[str, list[str]] = defaultdict(list)
    for crate in metadata["packages"]:
        name = f"{crate['name']} v{crate['version']}"
        if name not in names or crate["source"] is None:
            continue
        lines.append(f"{name} ({crate['license']}) {crate['repository'] or ''}")
        for file in sorted(Path(crate["manifest_path"]).parent.iterdir()):
            if file.is_file() and file.name.upper().startswith(LICENCE_FILES):
                users_by_text[file.read_text("utf-8", "replace").strip()].append(name)
    for text, users in users_by_text.items():
        lines += ["", "=" * 80, *users, "=" * 80, text]
    sys.stdout.buffer.write("\n".join([*lines, ""]).encode())


if __name__ == "__main__":
    main()
