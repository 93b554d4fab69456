"""Every command and main public call, on a small input and one ten times larger, beside the work it cannot avoid.

    python benchmarks/commands.py DATA [MODEL...] [--frames 100] [--only check predict] [--families softmax]
                                  [--backbone fast] [--chessboard PHOTOS --board 15x9]

The inputs are made from DATA's training frames, whose classes each MODEL must have. `--only` takes the first words
of rows. Each figure comes from a process of its own, with an empty cache, on all cores. Imports are timed only in the
`start` rows, but a command's time holds its loading and tracing, and so does its floor's. It needs Linux.
"""

import argparse
import functools
import multiprocessing
import os
import resource
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from agriseg_cli.arguments import parse_positive_int, parse_size
from agriseg_cli.startup import import_library

import_library()
from command_cases import (  # noqa: E402
    BenchmarkCase,
    list_family_cases,
    list_file_cases,
    list_model_cases,
    list_tensorflow_cases,
)
from command_inputs import BenchmarkInputs  # noqa: E402

import agriseg_tf as ag  # noqa: E402 (without TensorFlow, which would count in every peak of memory)

WITHOUT_TENSORFLOW = "start --help", "start check", "check", "import", "convert", "frames", "calibrate"


# What the next forked process runs. Closures cannot be sent to it.
pending: list[Callable[[], object]] = []


def run_pending() -> object:
    return pending.pop()()


def run_in_child_process(job: Callable[[], object]) -> object:
    pending[:] = [job]
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(run_pending).result()


def time_job(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def measure_case(
    case: BenchmarkCase, inputs: BenchmarkInputs, part: str
) -> tuple[float, float, str, float | None]:
    """Seconds, peak megabytes, the floor's name, and its seconds if this process can tell them."""
    shutil.rmtree(inputs.out, ignore_errors=True)
    inputs.out.mkdir()
    with tempfile.TemporaryDirectory(dir=inputs.out.parent) as cache:
        os.environ["AGRISEG_CACHE"] = cache
        jobs = case.prepare(inputs)
        seconds = time_job(getattr(jobs, part))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        return seconds, peak, jobs.floor_name, time_job(jobs.floor) if jobs.warm else None


def print_row(case: BenchmarkCase, inputs: BenchmarkInputs) -> None:
    cells = [case.name, str(inputs.count) if case.scales else ""]
    try:
        seconds, peak, floor_name, floor = run_in_child_process(lambda: measure_case(case, inputs, "work"))
        cells += [f"{seconds:.2f}", "" if case.name.startswith("start") else f"{peak:.0f}"]
        if floor_name:
            floor = floor or run_in_child_process(lambda: measure_case(case, inputs, "floor"))[0]
            cells += [f"{floor:.2f}", f"{seconds / floor:.2f}×", floor_name]
    except Exception as error:  # Such as a format that this family cannot have. The other rows still count.
        cells[2:] = ["", "", "", "", f"Failed: {' '.join(str(error).split())[:200]}"]
    print("| " + " | ".join(cells + [""] * (7 - len(cells))) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--frames", type=parse_positive_int, default=100, help="in the small input")
    parser.add_argument("--only", nargs="+", default=[""], metavar="ROW")
    parser.add_argument("--families", nargs="*", help="to train; default: all")
    parser.add_argument("--backbone", help="for the families that take one")
    parser.add_argument("--chessboard", type=Path, help="images for `calibrate`")
    parser.add_argument("--board", type=parse_size, default=(15, 9))
    args = parser.parse_args()

    def list_cases() -> Iterator[BenchmarkCase]:
        yield from list_file_cases(args)
        if all(row.startswith(WITHOUT_TENSORFLOW) for row in args.only):
            return
        # Imported once, after the cases that do without it. No op runs here, so forking stays safe.
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        families = ag.models.FAMILIES
        yield from list_tensorflow_cases()
        for name in families if args.families is None else args.families:
            yield from list_family_cases(name, args.backbone)
        for path in args.models:
            yield from list_model_cases(path)

    with tempfile.TemporaryDirectory() as root:
        small, large = (
            run_in_child_process(
                functools.partial(BenchmarkInputs, args.data.absolute(), Path(root, str(count)), count)
            )
            for count in (args.frames, 10 * args.frames)
        )
        print("| | Frames | Seconds | Peak MB | Floor | Ratio | The floor is |\n" + "|---" * 7 + "|")
        for case in list_cases():
            if case.name.startswith(tuple(args.only)):
                for inputs in (small, large) if case.scales else (small,):
                    print_row(case, inputs)


if __name__ == "__main__":
    main()
