"""Runs real NCCL or RCCL over braid and over its own transport, checks both, and compares times.

Alone, it starts two ranks on this machine, for which one GPU is enough. Under torchrun or srun,
each copy is one rank. NCCL reads its settings once, so every run has fresh processes.

Two processes take turns on one GPU, and their times show only that. So alone, the times are those
of nccl-job, whose ranks are threads.
"""

import argparse
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
PROTOCOLS = ("Simple", "LL", "LL128")
RUN_SECONDS = 600
TIMED = (
    *(f"allreduce:{size}" for size in ("1K", "64K", "1M", "16M", "256M")),
    *(f"{name}:1M" for name in ("reducescatter", "allgather", "broadcast", "sendrecv", "alltoall")),
)
# Slurm has no variable for a free port.
DEFAULT_PORT = 29500

Environment = dict[str, str]


class Failure(Exception):
    """Ends the test with a message and no traceback."""


@dataclass(frozen=True)
class Rank:
    index: int
    local_index: int
    count: int


def launched_rank(env: Mapping[str, str]) -> Rank | None:
    """The rank that a launcher has made of this process, if any."""
    for names in (
        ("RANK", "LOCAL_RANK", "WORLD_SIZE"),
        ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS"),
    ):
        if all(name in env for name in names):
            rank = Rank(*(int(env[name]) for name in names))
            if rank.count > 1:
                return rank
    return None


def find_runtime() -> str:
    """The value for `braid bench --memory`."""
    try:
        import torch
    except ImportError as error:
        raise Failure(f"this test needs a GPU and PyTorch, which {sys.executable} lacks") from error
    if not torch.cuda.is_available():
        raise Failure("this test needs a GPU, and PyTorch sees none")
    return "hip" if torch.version.hip else "cuda"


def settings(rank: Rank, protocol: str, library: Path | None, alone: bool) -> Environment:
    """`library` is None for NCCL's own transport."""
    env = dict(os.environ)
    env.pop("NCCL_NET", None)
    # Otherwise PyTorch looks for torchrun's own store at the port that each run is given.
    env.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    env.update(
        RANK=str(rank.index),
        LOCAL_RANK=str(rank.local_index),
        WORLD_SIZE=str(rank.count),
        NCCL_PROTO=protocol,
        NCCL_DEBUG="INFO",
        NCCL_DEBUG_SUBSYS="INIT,NET",
        NCCL_NET_PLUGIN="none",
    )
    if library:
        # Naming the net makes a fallback an error.
        search = filter(None, (str(library), env.get("LD_LIBRARY_PATH")))
        env.update(NCCL_NET_PLUGIN="braid", NCCL_NET="braid", LD_LIBRARY_PATH=":".join(search))
    if alone:
        # Ranks that seem to be on different machines use the network, even on one GPU.
        env.update(NCCL_HOSTID=f"braid-test-{rank.index}", NCCL_SOCKET_IFNAME="lo")
    return env


def check_carrier(log: str, expect_braid: bool, must_cross_network: bool) -> None:
    """Holds one rank's log to the transport that the run was meant to use."""
    chosen = set(re.findall(r"Using network (\S+)", log))
    carriers = set(re.findall(r"via NET/([^/\s]+)/", log))
    if not chosen or any((net == "braid") != expect_braid for net in chosen | carriers):
        meant = "braid" if expect_braid else "its own transport"
        raise Failure(f"NCCL was to use {meant}, but its log names {sorted(chosen | carriers)}")
    if must_cross_network and not carriers:
        raise Failure("NCCL's log shows no connection over the network; use two machines or more")


def wait_for(workers: list[subprocess.Popen[bytes]]) -> None:
    """Stops at the first failure, since the other ranks would wait for that one."""
    deadline = time.monotonic() + RUN_SECONDS
    while True:
        statuses = [worker.poll() for worker in workers]
        if any(statuses):
            raise Failure(f"a rank failed; exit statuses: {statuses}")
        if None not in statuses:
            return
        if time.monotonic() > deadline:
            raise Failure(f"no end after {RUN_SECONDS} s")
        time.sleep(0.1)


def run(ranks: list[Rank], protocol: str, library: Path | None, port: int) -> dict[str, float]:
    """Returns the first rank's seconds for each operation. Logs are kept if the run fails."""
    alone = len(ranks) > 1
    work = Path(tempfile.mkdtemp(prefix="braid-test-gpu-"))
    meeting = f"file://{work}/store" if alone else f"tcp://{os.environ['MASTER_ADDR']}:{port}"
    workers = []
    try:
        for rank in ranks:
            env = settings(rank, protocol, library, alone)
            env["NCCL_DEBUG_FILE"] = f"{work}/{rank.index}.log"
            command = [sys.executable, f"{HERE}/worker.py", f"{work}/{rank.index}.json", meeting]
            workers.append(subprocess.Popen(command, env=env))
        wait_for(workers)
        for rank in ranks:
            log = (work / f"{rank.index}.log").read_text(errors="replace")
            check_carrier(log, library is not None, must_cross_network=rank.index == 0)
    except (Failure, OSError) as error:
        net = "braid" if library else "NCCL's own transport"
        raise Failure(f"{protocol} over {net}: {error} (NCCL's logs are in {work})") from error
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    seconds: dict[str, float] = json.loads((work / f"{ranks[0].index}.json").read_text())
    shutil.rmtree(work)
    return seconds


def loaded_library(maps: str, name: str) -> str:
    """The file of a library in the text of /proc/self/maps."""
    found = re.search(rf" (/.*/{name}(-[0-9a-f]+)?\.so[.\d]*)$", maps, re.MULTILINE)
    if not found:
        raise Failure(f"PyTorch has loaded no {name}.so, so there is none to time")
    return found[1]


def time_as_threads(build: Path) -> None:
    maps = Path("/proc/self/maps").read_text()
    command = [f"{build}/real-nccl/nccl-job", "time", "--build", str(build), *TIMED]
    for name in ("nccl", "cudart"):
        command += [f"--{name}", loaded_library(maps, f"lib{name}")]
    if subprocess.run(command, check=False).returncode:
        raise Failure("nccl-job failed")


def exercise_buffers(braid: Path, runtime: str) -> None:
    for placement in ("device", "pinned", "shared", "plain"):
        flags = f"--memory {runtime} --placement {placement} --check --iterations 20 --min-size 64K"
        env = {**os.environ, "NCCL_SOCKET_IFNAME": "lo"}
        if subprocess.run([str(braid), "bench", *flags.split()], env=env, check=False).returncode:
            raise Failure(f"braid bench {flags} failed")


def test(build: Path) -> None:
    runtime = find_runtime()
    if not (build / "lib/libnccl-net-braid.so").exists():
        raise Failure(f"{build} holds no plugin: run make")
    launched = launched_rank(os.environ)
    has_threads = not launched and runtime == "cuda"
    if has_threads and not (build / "real-nccl/nccl-job").exists():
        raise Failure(f"{build} holds no nccl-job: run make real-nccl")
    if launched and "MASTER_ADDR" not in os.environ:
        raise Failure("set MASTER_ADDR to the machine of rank 0")
    ranks = [launched] if launched else [Rank(0, 0, 2), Rank(1, 1, 2)]
    ports = itertools.count(int(os.environ.get("MASTER_PORT", DEFAULT_PORT)) + 1)
    lines = [f"{'':7}{'':22}{'braid µs':>12}{'own µs':>12}{'speed-up':>10}"]
    for protocol in PROTOCOLS:
        ours, theirs = (run(ranks, protocol, net, next(ports)) for net in (build / "lib", None))
        for name, seconds in ours.items():
            figures = (
                f"{seconds * 1e6:12.1f}{theirs[name] * 1e6:12.1f}{theirs[name] / seconds:10.2f}"
            )
            lines.append(f"{protocol:7}{name:22}{figures}")
    if ranks[0].index == 0:
        if launched:
            print(*lines, sep="\n")
        print("Under PyTorch every result was right, and braid carried its runs.\n", flush=True)
        exercise_buffers(build / "bin/braid", runtime)
    if has_threads:
        time_as_threads(build)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=HERE.parent / "build", help="what make left")
    try:
        test(parser.parse_args().build.resolve())
    except Failure as failure:
        sys.exit(f"test-gpu: {failure}")


if __name__ == "__main__":
    main()
