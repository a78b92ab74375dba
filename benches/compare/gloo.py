"""Times Gloo's f32 all-reduce by the steps of `allhands bench` (src/cli/bench/measure.rs).

It takes the arguments of mpi.c, and prints the same JSON.
"""

import json
import os
import sys
import time

import torch
import torch.distributed as dist

PERIOD = 1021
FEWEST_ITERATIONS, MOST_ITERATIONS = 5, 10_000
WARM_UP = 0.2


def values(rank: int, salt: int) -> torch.Tensor:
    return (1 + (torch.arange(PERIOD) * (rank + 1) + 3 * rank + 7 * salt) % 101).float()


class Subject:
    def __init__(self, count: int) -> None:
        self.data = torch.empty(count)
        whole = count - count % PERIOD
        self.periods, self.rest = self.data[:whole].view(-1, PERIOD), self.data[whole:]

    def time_calls(self, salt: int, calls: int) -> list[float]:
        given, seconds = values(dist.get_rank(), salt), []
        for _ in range(calls):
            self.periods.copy_(given)
            self.rest.copy_(given[: len(self.rest)])
            dist.barrier()
            start = time.perf_counter()
            dist.all_reduce(self.data)
            seconds.append(time.perf_counter() - start)
        return seconds

    def count_wrong(self, salt: int) -> int:
        right = torch.stack([values(rank, salt) for rank in range(dist.get_world_size())]).sum(0)
        rest = self.rest != right[: len(self.rest)]
        return int((self.periods != right).count_nonzero() + rest.count_nonzero())


def largest(numbers: list[float]) -> list[float]:
    tensor = torch.tensor(numbers, dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def warm_up(subject: Subject, budget: float) -> int:
    """Gives the number of iterations that fit `budget`, on which the ranks agree."""
    start, done = time.perf_counter(), 0
    while True:
        done += len(subject.time_calls(1, done + 1))
        [elapsed] = largest([time.perf_counter() - start])
        if elapsed >= budget * WARM_UP or done >= MOST_ITERATIONS * WARM_UP:
            return min(max(int(budget / elapsed * done), FEWEST_ITERATIONS), MOST_ITERATIONS)


def measure(size: int, budget: float) -> dict[str, float]:
    subject = Subject(size // 4)
    subject.time_calls(0, 1)
    wrong = subject.count_wrong(0)
    seconds = sorted(largest(subject.time_calls(1, warm_up(subject, budget))))
    [most_wrong] = largest([wrong + subject.count_wrong(1)])
    median = round(seconds[len(seconds) // 2] * 1e6, 3)
    return {"size": subject.data.nbytes, "time_us": median, "wrong": int(most_wrong)}


def main() -> None:
    collective, budget, core_list, sizes = sys.argv[1:]
    if collective != "all-reduce":
        raise SystemExit("only all-reduce is compared with Gloo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    # As for the others, only the calling thread is pinned. Gloo's own can use any of the cores.
    cores = core_list.split(",")
    os.sched_setaffinity(0, {int(cores[dist.get_rank() % len(cores)])})
    results = [measure(int(size), float(budget)) for size in sizes.split(",")]
    if dist.get_rank() == 0:
        ranks = dist.get_world_size()
        print(json.dumps({"version": torch.__version__, "ranks": ranks, "results": results}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
