"""Compare with segmentation_models.pytorch: mIoU on `test` against training time, and against frame rate.

    python benchmarks/compare_smp.py DATA WORK "accurate=" "fast=--backbone fast --epochs 8" ...

First run smp_baseline.py into WORK. Each NAME=OPTIONS is an `agriseg train` into WORK/NAME, on one thread, from an
empty cache. All of its CPU time counts, including start-up, encoding, validation and saving. Results are appended to
WORK/ours.jsonl, and a run that is already recorded is not repeated.

Frame rates are through ONNX Runtime on all cores, from a frame at DATA's size to its labels, including the solver. The
files run in alternation, so that load on the machine affects all equally. The plot is WORK/peer.png.
"""

import argparse
import json
import os
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import agriseg_tf as ag
from agriseg_tf.runtime.sessions import open_session

ONE_THREAD = dict.fromkeys(("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OMP_NUM_THREADS"), "1")


def read_rows(log: Path) -> list[dict]:
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def measure_training_minutes(data: Path, run: Path, options: str) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "agriseg_cli", "train", data, "-o", run, *shlex.split(options)]
        subprocess.run(command, check=True, env=os.environ | ONE_THREAD | {"AGRISEG_CACHE": cache})
    return (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before) / 60


def add_frame_rates(rows: list[dict], work: Path, images: list[np.ndarray]) -> None:
    sessions, seconds = [open_session(work / row["file"], 0) for row in rows], [[] for _ in rows]
    for _ in range(3):
        for session, session_seconds in zip(sessions, seconds, strict=True):
            start = time.perf_counter()
            # Long enough that the other sessions' threads have stopped spinning.
            while (now := time.perf_counter()) < start + 1.5:
                session.run(["labels"], {"images": images[len(session_seconds) % len(images)][None]})
                session_seconds.append(time.perf_counter() - now)
    for row, session_seconds in zip(rows, seconds, strict=True):
        row["fps"] = 1 / np.median(session_seconds)


def plot_results(agriseg_rows: list[dict], baseline_rows: list[dict], title: str, path: Path) -> None:
    figure = Figure((8.5, 3.4), dpi=110, layout="constrained")
    captions = {"minutes": "Training, CPU minutes", "fps": "Frames a second in ONNX Runtime"}
    for axes, (key, caption) in zip(figure.subplots(1, 2, sharey=True), captions.items(), strict=True):
        for rows, marker, package in (
            (agriseg_rows, "o", "agriseg"),
            (baseline_rows, "s", "segmentation_models.pytorch"),
        ):
            axes.plot([row[key] for row in rows], [row["test"] for row in rows], marker, label=package)
            for row in rows:
                point = row[key], row["test"]
                axes.annotate(row["name"], point, (0, 6), textcoords="offset points", ha="center", size=8)
        axes.margins(0.18)
        axes.set(xlabel=caption)
        axes.set_xlim(left=-0.1 * axes.get_xlim()[1])
        axes.grid(alpha=0.3)
    figure.axes[0].set_ylabel(f"mIoU on {title} test")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("runs", nargs="*", metavar="NAME=OPTIONS")
    args = parser.parse_args()
    data, log = ag.data.load(args.data), args.work / "ours.jsonl"
    images = [frame.image() for frame in data.frames("test")[::5]]

    for name, options in (run.split("=", 1) for run in args.runs):
        if all(row["name"] != name for row in read_rows(log)):
            row = {"name": name, "minutes": measure_training_minutes(args.data, args.work / name, options)}
            row["test"] = 100 * ag.models.load(args.work / name).report(data, "test").mean_iou
            with log.open("a") as file:
                print(json.dumps(row), file=file)
    agriseg_rows = [row | {"file": f"{row['name']}_onnx/model.onnx"} for row in read_rows(log)]
    for row in agriseg_rows:
        if not (file := args.work / row["file"]).exists():
            ag.export.export(ag.models.load(args.work / row["name"]), file.parent, "onnx", samples=images[:2])
    baseline_rows = [
        row | {"name": f"{row['minutes']:g} min"}
        for row in read_rows(args.work / "peer.jsonl")
        if "test" in row
    ]
    add_frame_rates(agriseg_rows + baseline_rows, args.work, images)

    print("| Model | mIoU | Training, CPU minutes | Frames a second |\n|---|--:|--:|--:|")
    for row in agriseg_rows + baseline_rows:
        name = f"{row['decoder']} on {row['encoder']}" if "encoder" in row else row["name"]
        print(f"| {name} | {row['test']:.1f} | {row['minutes']:.1f} | {row['fps']:.1f} |")
    plot_results(agriseg_rows, baseline_rows, args.data.name, args.work / "peer.png")


if __name__ == "__main__":
    main()
