"""Sharing the processor. A parallel step waits for its slowest thread, so more threads than free cores stall it."""

import math
import os
import time

import psutil
import torch

INTERVAL = 1.0  # seconds between looks
SLACK = 0.55  # of a core, which others may use before a thread is given up


def threads_for(cores: int, others: float, most: int) -> int:
    """`others` is how many of the cores other processes keep busy."""
    return max(1, min(most, math.floor(cores - others + SLACK)))


class CoreSharing:
    """Off until `start`, as a library must not change its caller's threads."""

    since = math.inf

    def start(self) -> None:
        if hasattr(os, "sched_getaffinity"):
            self.cores, self.most = os.sched_getaffinity(0), torch.get_num_threads()
            self.since, self.spent = time.monotonic(), self._spent_by_others()

    def adjust(self) -> None:
        """A thread count that the user or a launcher has set is kept."""
        if (seconds := time.monotonic() - self.since) > INTERVAL and "OMP_NUM_THREADS" not in os.environ:
            before, self.spent, self.since = self.spent, self._spent_by_others(), self.since + seconds
            threads = threads_for(len(self.cores), (self.spent - before) / seconds, self.most)
            if threads != torch.get_num_threads():
                torch.set_num_threads(threads)

    def _spent_by_others(self) -> float:
        times = (times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in self.cores)
        return sum(each.user + each.nice + each.system for each in times) - time.process_time()


sharing = CoreSharing()
