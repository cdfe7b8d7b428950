"""Tests the parts of run.py that need no GPU, with a stand-in for the worker."""

import os
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import run

WORKER = """
import os, sys, time
env = os.environ
if env["NCCL_PROTO"] == "fail":
    time.sleep(60) if env["RANK"] == "0" else sys.exit(3)
assert env["NCCL_HOSTID"].endswith(env["RANK"]) and env["NCCL_SOCKET_IFNAME"] == "lo"
net = "Socket" if env["NCCL_PROTO"] == "fall back" else env.get("NCCL_NET", "Socket")
with open(env["NCCL_DEBUG_FILE"], "w") as log:
    print(f"Using network {net}", f"0[0] -> 1[0] [send] via NET/{net}/0", file=log)
with open(sys.argv[1], "w") as times:
    times.write('{"allreduce 4 B": 0.5}')
"""


class RunTest(unittest.TestCase):
    def two_ranks(self, protocol: str, library: Path | None) -> dict[str, float]:
        with (
            tempfile.TemporaryDirectory() as here,
            mock.patch.object(run, "HERE", Path(here)),
            mock.patch.object(tempfile, "tempdir", here),
            mock.patch.dict(os.environ, NCCL_NET="inherited"),
        ):
            Path(here, "worker.py").write_text(WORKER)
            return run.run([run.Rank(0, 0, 2), run.Rank(1, 1, 2)], protocol, library, 0)

    def test_both_transports_give_their_times(self) -> None:
        for library in (Path("lib"), None):
            self.assertEqual(self.two_ranks("LL", library), {"allreduce 4 B": 0.5})

    def test_a_fallback_fails(self) -> None:
        with self.assertRaisesRegex(run.Failure, "was to use braid.*Socket"):
            self.two_ranks("fall back", Path("lib"))

    def test_one_failed_rank_ends_the_run(self) -> None:
        with self.assertRaisesRegex(run.Failure, r"a rank failed.*\[None, 3\]"):
            self.two_ranks("fail", None)

    def test_a_run_that_stays_off_the_network_fails(self) -> None:
        with self.assertRaisesRegex(run.Failure, "no connection over the network"):
            run.check_carrier("Using network braid\nvia P2P/IPC", True, True)

    def test_a_loaded_library_is_found_by_its_name(self) -> None:
        maps = (
            "7f00-7f01 r-xp 0 08:01 1   /my env/lib/libnccl.so.2\n"
            "7f02-7f03 r-xp 0 08:01 2   /lib/libcudart-d0da41ae.so.12\n"
        )
        self.assertEqual(run.loaded_library(maps, "libnccl"), "/my env/lib/libnccl.so.2")
        self.assertEqual(run.loaded_library(maps, "libcudart"), "/lib/libcudart-d0da41ae.so.12")
        with self.assertRaisesRegex(run.Failure, "no librccl.so"):
            run.loaded_library(maps, "librccl")

    def test_launchers_are_recognised(self) -> None:
        torchrun = {"RANK": "9", "LOCAL_RANK": "1", "WORLD_SIZE": "16"}
        srun = {"SLURM_PROCID": "9", "SLURM_LOCALID": "1", "SLURM_STEP_NUM_TASKS": "16"}
        for env in (torchrun, srun):
            self.assertEqual(run.launched_rank(env), run.Rank(9, 1, 16))
        self.assertIsNone(run.launched_rank({**srun, "SLURM_STEP_NUM_TASKS": "1"}))
