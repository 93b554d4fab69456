"""Compare `ops.alpha_expansion` on non-metric tables with AD3, QPBO moves and max-product.

    pip install gco-wrapper PyMaxflow thinqpbo ad3
    python benchmarks/solver_non_metric.py DATA [--paper MODEL]

DATA holds `snakes.npz` and, for --paper, the `camvid` on which that deep SSVM was trained. AD3's own build needs
its .pyx files run through Cython 0.29 again on Python 3.11 and later. Times are CPU time on one thread.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import snakes
import solver_non_metric_baselines as baselines
import solver_problems as problems
import tensorflow as tf
from solver_baselines import iterate_graphs
from solver_problems import BenchmarkProblem

import agriseg_tf as ag

HEADER = (
    "Problem",
    "agriseg, ms",
    "Best baseline",
    "Baseline, ms",
    "Speed-up",
    "Energy",
    "AD3's time",
    "Gap",
    "Gap to AD3's LP",
)
SIZE, SEED = (32, 32), 1


def generate_problems(data_directory: Path, paper_model: Path | None) -> Iterator[BenchmarkProblem]:
    for labels, deviation in (2, 2), (5, 0.5), (5, 2), (11, 1):
        yield problems.build_random_table_problem(SIZE, labels, deviation, seed=SEED)
    yield problems.build_random_table_problem(SIZE, 8, 1, shared=True, seed=SEED + 2)
    yield problems.build_denoising_problem(SIZE, 16)

    path = str(data_directory / "snakes.npz")
    model = snakes.train_model(path)
    colours, masks = snakes.read_split(path, "test")
    outputs = {name: values.numpy() for name, values in model(colours[:32]).items()}
    # Loss-augmented as in training, which makes them hardest.
    margins = np.arange(snakes.LABELS) != np.where(masks == 255, 0, masks)[:32, ..., None]
    yield BenchmarkProblem("learned snakes", outputs["unary"] - margins, outputs["tables"])

    if paper_model:
        image = ag.data.load(data_directory / "camvid").frames("val")[0].image()
        outputs = ag.models.load(paper_model)(image[None])
        yield BenchmarkProblem("learned by the paper's model", outputs["unary"], outputs["tables"])


def compare_with_baselines(problem: BenchmarkProblem) -> list[str]:
    arguments = {
        key: tf.constant(value) for key, value in vars(problem).items() if isinstance(value, np.ndarray)
    }
    times = []
    for _ in range(9):
        start = time.process_time()
        labels = ag.ops.alpha_expansion(**arguments).numpy()
        times.append(time.process_time() - start)
    frame_graphs, seconds = list(iterate_graphs(problem)), statistics.median(times)
    minima_sum = sum(
        graph.unary.min(-1).sum() + baselines.get_per_edge_tables(graph).min((1, 2)).sum()
        for graph in frame_graphs
    )

    def sum_energies(labellings: list[np.ndarray]) -> float:
        return (
            sum(graph.compute_energy(x.ravel()) for graph, x in zip(frame_graphs, labellings, strict=True))
            - minima_sum
        )

    solvers = {
        "AD3": baselines.run_ad3,
        "QPBO": baselines.run_qpbo_expansion,
        "max-product": baselines.run_max_product,
    }
    runs = {name: list(zip(*map(solve, frame_graphs), strict=True)) for name, solve in solvers.items()}
    results = {name: (round(sum_energies(run[0]), 2), sum(run[1])) for name, run in runs.items()}
    best = min(results, key=results.get)  # Ties in energy are broken by time.
    actual_energy, (baseline_energy, baseline_seconds) = sum_energies(labels), results[best]
    bounds = (
        np.sum(ag.ops.lower_bound(**arguments), dtype=float) - minima_sum,
        sum(runs["AD3"][2]) - minima_sum,
    )
    return [
        problem.describe(),
        f"{seconds * 1e3 / len(frame_graphs):.2f}",
        best,
        f"{baseline_seconds * 1e3 / len(frame_graphs):,.1f}",
        f"{baseline_seconds / seconds:.0f}×",
        f"{actual_energy / baseline_energy - 1:+z.2%}",
        f"{results['AD3'][1] / seconds:.0f}×",
        *(f"{1 - bound / actual_energy:z.2%}" for bound in bounds),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--paper", type=Path, metavar="MODEL")
    arguments = parser.parse_args()
    tf.config.threading.set_intra_op_parallelism_threads(1)
    rows = [compare_with_baselines(problem) for problem in generate_problems(arguments.data, arguments.paper)]
    for row in HEADER, ["---"] * len(HEADER), *rows:
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
