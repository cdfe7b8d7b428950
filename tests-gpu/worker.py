"""One rank of one run: checks and times NCCL's operations, and writes the times as JSON."""

import json
import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

# Elements of 4 bytes: one, an odd number that ends within a cache line, and 16 MiB.
COUNTS = (1, 65_537, 4 << 20)
TIMED_ROUNDS = 20
PATIENCE = timedelta(seconds=120)


@dataclass
class Case:
    run: Callable[[], object]
    result: torch.Tensor
    expected: torch.Tensor


def payload(rank: int, count: int) -> torch.Tensor:
    """Integers, so that sums are exact, which differ by rank and position."""
    return (torch.arange(count, dtype=torch.int32, device="cuda") * 7 + rank * 1009) % 65_521


def allreduce(rank: int, ranks: int, count: int) -> Case:
    result, total = payload(rank, count), payload(0, count)
    for other in range(1, ranks):
        total += payload(other, count)
    return Case(lambda: dist.all_reduce(result), result, total)


def allgather(rank: int, ranks: int, count: int) -> Case:
    share = max(count // ranks, 1)
    mine, expected = payload(rank, share), torch.cat([payload(r, share) for r in range(ranks)])
    result = torch.full_like(expected, -1)
    return Case(lambda: dist.all_gather_into_tensor(result, mine), result, expected)


def broadcast(rank: int, ranks: int, count: int) -> Case:
    result = payload(rank, count)
    return Case(lambda: dist.broadcast(result, ranks - 1), result, payload(ranks - 1, count))


def sendrecv(rank: int, ranks: int, count: int) -> Case:
    before, after = (rank - 1) % ranks, (rank + 1) % ranks
    mine = payload(rank, count)
    result = torch.full_like(mine, -1)

    def run() -> None:
        steps = [dist.P2POp(dist.isend, mine, after), dist.P2POp(dist.irecv, result, before)]
        for request in dist.batch_isend_irecv(steps):
            request.wait()

    return Case(run, result, payload(before, count))


def alltoall(rank: int, ranks: int, count: int) -> Case:
    share = max(count // ranks, 1)
    mine = torch.cat([payload(rank * ranks + to, share) for to in range(ranks)])
    expected = torch.cat([payload(source * ranks + rank, share) for source in range(ranks)])
    result = torch.full_like(mine, -1)
    return Case(lambda: dist.all_to_all_single(result, mine), result, expected)


def check_and_time(name: str, case: Case) -> float:
    case.run()
    torch.cuda.synchronize()
    wrong = int((case.result != case.expected).sum())
    if wrong:
        sys.exit(f"{name}: {wrong} of {case.expected.numel()} elements are wrong")
    dist.barrier()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(TIMED_ROUNDS):
        case.run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / TIMED_ROUNDS


def main() -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(
        "nccl", init_method=sys.argv[2], rank=rank, world_size=ranks, timeout=PATIENCE
    )
    seconds = {}
    for operation in (allreduce, allgather, broadcast, sendrecv, alltoall):
        for count in COUNTS:
            name = f"{operation.__name__} {4 * count} B"
            seconds[name] = check_and_time(name, operation(rank, ranks, count))
    dist.destroy_process_group()
    Path(sys.argv[1]).write_text(json.dumps(seconds))


if __name__ == "__main__":
    main()
