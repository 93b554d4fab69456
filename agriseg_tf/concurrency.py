"""CPU capabilities and quotas, and a bounded parallel map."""

import functools
import math
import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

# Without these, each library starts a thread for every core of the host. The compiled ops read the first.
_THREAD_VARIABLES = (
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "OMP_NUM_THREADS",
)


def get_cpu_count() -> int:
    """Return the number of cores that this process may use, given its affinity and its cgroup quota."""
    return min(_get_visible_cpu_count(), _read_cpu_quota() or sys.maxsize)


def limit_threads_to_quota() -> None:
    """Under a CPU quota, set the libraries' thread-count variables, except those that are already set."""
    if get_cpu_count() < _get_visible_cpu_count():
        for name in _THREAD_VARIABLES:
            os.environ.setdefault(name, str(get_cpu_count()))


@functools.cache
def has_native_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions and oneDNN is enabled. Otherwise float32 is faster."""
    with suppress(OSError):
        uses_onednn = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "").lower() not in ("0", "false")
        return uses_onednn and b"avx512_bf16" in Path("/proc/cpuinfo").read_bytes()
    return False


def _get_visible_cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _read_cpu_quota(root: Path = Path("/")) -> int | None:
    """Return the lowest CPU quota of this process's cgroups, rounded up to cores. `docker --cpus` sets one."""
    limits = []
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers:
                mount, names = "sys/fs/cgroup", ["cpu.max"]
            elif "cpu" in controllers.split(","):
                mount, names = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
            else:
                continue
            # A parent's limit applies too, and a container may see its cgroup as the root.
            for level in (group_path := Path(group.lstrip("/")), *group_path.parents):
                with suppress(OSError, ValueError):
                    fields = [
                        field for name in names for field in (root / mount / level / name).read_text().split()
                    ]
                    quota, period = map(int, fields)
                    limits += [math.ceil(quota / period)] * (quota > 0)
    return min(limits, default=None)


def map_in_threads[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    max_workers: int = 8,
    *,
    items_per_worker: int = 2,
) -> Iterator[Result]:
    """Yield `function(item)` in order, using up to `max_workers` threads that each read `items_per_worker` ahead."""
    worker_count = min(get_cpu_count(), max_workers)
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(worker_count) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > items_per_worker * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
