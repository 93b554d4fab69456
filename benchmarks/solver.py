"""Time `ops.alpha_expansion` against GCO v3 and PyMaxflow, and print the tables of docs/solver-speed.md.

    pip install gco-wrapper PyMaxflow
    python benchmarks/solver.py DATA camvid=runs/fast camvid=runs/accurate camvid=runs/paper ycor=offroad

DATA holds the named dataset directories and `middlebury/tsukuba-im{L,R}.png`. Every
model is a deep SSVM, and is timed on its own energies. Each dataset's first model also gives the unaries for the
shared-table and superpixel rows. The first dataset's `fast` and `accurate` models are timed in DivMBest and in
training. Times on one thread are CPU time. For the others, run it on an idle Linux machine with two cores.
"""

import argparse
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import keras
import numpy as np
import solver_baselines as baselines
import solver_problems as problems
import solver_training as training
import tensorflow as tf
from matplotlib.figure import Figure
from solver_problems import BenchmarkProblem

import agriseg_tf as ag
from agriseg_tf.media.images import read_image

TABLE_NAMES = ["scaling", "threads", "diverse", "peers", "training"]
SIZES = [(80, 160), (240, 320), (480, 640)]
FRAME_COUNT = 8  # From each dataset, evenly spread over `val`.


@dataclass
class ModelOutputs:
    """A trained model, and its outputs for some frames of its dataset."""

    name: str
    model: keras.Model
    images: list[np.ndarray]
    outputs: list[dict[str, np.ndarray]]

    @classmethod
    def load(cls, data_directory: Path, argument: str) -> ModelOutputs:
        name, path = argument.split("=")
        model = ag.models.load(path)
        files = sorted((data_directory / name / "val/images").iterdir())
        images = [read_image(files[i * len(files) // FRAME_COUNT]) for i in range(FRAME_COUNT)]
        return cls(name, model, images, [run_model(model, image) for image in images])

    def get_unary(self, frame: int) -> np.ndarray:
        return self.outputs[frame]["unary"][0]

    def build_potts_problem(
        self, size: tuple[int, int], frames: range, scale: float = 1, name: str = ""
    ) -> BenchmarkProblem:
        return problems.build_potts_problem(
            name or self.name,
            [self.get_unary(i) for i in frames],
            [self.images[i] for i in frames],
            size,
            scale,
        )

    def get_model_energies(self) -> BenchmarkProblem:
        first = self.outputs[0]
        same_size = [outputs for outputs in self.outputs if outputs["unary"].shape == first["unary"].shape][
            :4
        ]
        batched = {key: np.concatenate([outputs[key] for outputs in same_size]) for key in first}
        shared = {"tables": first["tables"]} if "weights" in first else {}
        return BenchmarkProblem(f"{self.name}, {self.model.backbone} backbone", **batched | shared)


def run_model(model: keras.Model, image: np.ndarray) -> dict[str, np.ndarray]:
    return {key: np.asarray(value) for key, value in model(image[None]).items()}


def make_timed_solver(
    problem: BenchmarkProblem, threads: int = 1, op: Callable = ag.ops.alpha_expansion, **options: object
) -> Callable[[], tuple[np.ndarray, float]]:
    """Return a function that calls the op eagerly and returns its labels and elapsed seconds."""
    arguments = {
        key: tf.constant(value) for key, value in vars(problem).items() if isinstance(value, np.ndarray)
    }

    def solve() -> tuple[np.ndarray, float]:
        # The op reads this variable on each call.
        with patch.dict(os.environ, TF_NUM_INTRAOP_THREADS=str(threads)):
            clock = time.process_time if threads == 1 else time.perf_counter
            start = clock()
            return op(**arguments, **options).numpy(), clock() - start

    return solve


def measure_median(
    run: Callable[[], tuple[np.ndarray, float]], min_seconds: float
) -> tuple[np.ndarray, float]:
    """Repeat `run` for about `min_seconds`, and return its result and median time."""
    runs = [run()]
    while len(runs) < 25 and sum(seconds for _, seconds in runs) < min_seconds:
        runs.append(run())
    return runs[0][0], statistics.median_low(seconds for _, seconds in runs)


def measure_side_by_side(first: Callable, second: Callable) -> tuple[np.ndarray, float, float]:
    """Run two solvers alternately. Return their labels, which must agree, and each one's median time."""
    (labels, _), (others, _) = first(), second()
    np.testing.assert_array_equal(labels, others)
    times = []
    while len(times) < 3 or (len(times) < 41 and np.sum(times) < 1):
        times.append((first()[1], second()[1]))
    return labels, *np.median(times, axis=0)


@dataclass
class SolverComparison:
    problem: str
    seconds: float  # Per frame.
    baseline_seconds: float
    energy: float  # The ratio of the op's energy to the baseline's, minus 1.

    @property
    def ratio(self) -> float:
        return self.baseline_seconds / self.seconds


def compare_with_baseline(problem: BenchmarkProblem, variants: list[Callable]) -> SolverComparison:
    """Compare the op with the fastest of the baseline's `variants`."""
    labels, seconds = measure_median(make_timed_solver(problem), 0.7)
    graphs = list(baselines.iterate_graphs(problem))

    def sum_energies(labellings: list[np.ndarray]) -> float:
        return sum(
            g.compute_energy(x.ravel()) - g.sum_term_minima() for g, x in zip(graphs, labellings, strict=True)
        )

    def run_baseline(solve: Callable) -> tuple[list[np.ndarray], float]:
        labellings, times = zip(*map(solve, graphs), strict=True)
        return list(labellings), sum(times)

    runs = [measure_median(lambda solve=solve: run_baseline(solve), 0.2) for solve in variants]
    baseline_labels, baseline_seconds = min(runs, key=lambda run: run[1])
    excess = sum_energies(list(labels)) / sum_energies(baseline_labels) - 1
    return SolverComparison(problem.describe(), seconds / len(graphs), baseline_seconds / len(graphs), excess)


def generate_problem_groups(
    data_directory: Path, sources: list[ModelOutputs]
) -> Iterator[tuple[str, list[Callable], Iterator[BenchmarkProblem]]]:
    gco = [
        baselines.run_gco_expansion,
        lambda graph: baselines.run_gco_expansion(graph, from_unary_minima=True),
    ]
    first_sources = list({source.name: source for source in reversed(sources)}.values())[::-1]
    frames = dict(zip(SIZES, [range(FRAME_COUNT), range(0, FRAME_COUNT, 3), range(4, 5)], strict=True))
    yield (
        "Network unaries, shared table (GCO v3)",
        gco,
        (s.build_potts_problem(z, frames[z]) for s in first_sources for z in SIZES),
    )

    for title, keys in ("A learned table on each edge", 2), ("A learned mix of tables", 3):
        model_problems = (source.get_model_energies() for source in sources if len(source.outputs[0]) == keys)
        yield f"{title} (PyMaxflow)", [baselines.run_pymaxflow_expansion], model_problems

    yield "Stereo (GCO v3)", gco, iter(problems.load_stereo_problems(data_directory))

    def build_superpixel_batch(source: ModelOutputs, nodes: int) -> BenchmarkProblem:
        # Each frame in four orientations, which produce different superpixels.
        views = [np.s_[::down, ::right] for down in (1, -1) for right in (1, -1)]
        unaries = [source.get_unary(i)[view] for i in range(FRAME_COUNT) for view in views]
        return problems.build_superpixel_problem(
            source.name, unaries, [x[view] for x in source.images for view in views], nodes
        )

    yield (
        "Superpixel graphs (GCO v3)",
        gco,
        map(build_superpixel_batch, (first_sources * 3)[2::-1], (300, 1000, 3000)),
    )

    source, size = first_sources[0], (120, 160)
    keras.utils.set_random_seed(0)
    untrained = ag.models.Softmax(source.model.classes, backbone="paper", image_size=size)
    unary = run_model(untrained, source.images[0])["unary"][0]
    hard = [problems.build_potts_problem("untrained network", [unary], source.images[:1], size)]
    hard += [
        problems.build_noise_problem(f"noise, weight {weight:g}", size, 11, weight)
        for weight in (0.5, 2, 100, 1000)
    ]
    hard += [
        source.build_potts_problem(size, range(1), k, f"{source.name}, smoothing ×{k}") for k in (10, 100)
    ]
    yield "Untrained, noise, strong smoothing (GCO v3)", gco, iter(hard)


def print_table(header: str, rows: list[str]) -> None:
    print("", header, re.sub(r"[^|]+", "---", header), *rows, sep="\n", flush=True)


def benchmark_baselines(
    data_directory: Path, sources: list[ModelOutputs]
) -> dict[str, list[SolverComparison]]:
    results = {}
    for title, variants, cases in generate_problem_groups(data_directory, sources):
        print(title, file=sys.stderr)
        if comparisons := [compare_with_baseline(problem, variants) for problem in cases]:
            results[title] = comparisons
    rows = []
    for title, group in results.items():
        mean = statistics.geometric_mean(c.ratio for c in group)
        rows.append(f"| **{title}** | | | **{mean:.1f}×** | |")
        for c in group:
            times = f"{c.seconds * 1e3:.2f} | {c.baseline_seconds * 1e3:,.1f}"
            rows.append(f"| {c.problem} | {times} | {c.ratio:.1f}× | {c.energy:+z.2%} |")
    print_table("| Problem | agriseg, ms per frame | Baseline, ms per frame | Speed-up | Energy |", rows)
    return results


def benchmark_threads(source: ModelOutputs) -> None:
    rows = []
    for problem in (
        source.build_potts_problem((160, 320), range(FRAME_COUNT)),
        source.build_potts_problem((320, 640), range(1)),
    ):
        _, one, two = measure_side_by_side(make_timed_solver(problem, 1), make_timed_solver(problem, 2))
        rows.append(f"| {problem.describe()} | {one * 1e3:.1f} | {two * 1e3:.1f} | {one / two:.2f}× |")
    print_table("| Problem | One thread, ms | Two, ms | Speed-up |", rows)


def read_memory_megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def benchmark_scaling(source: ModelOutputs) -> None:
    """Print time and memory by size. It must run first, because the op pools its working memory."""
    make_timed_solver(problems.build_noise_problem("to load the library", (4, 4), 2, 1))()
    rows = []
    for size in (320, 640), (720, 1280), (1080, 1920):
        problem = problems.build_mixed_problem(
            source.name, source.get_unary(0), source.images[0], size, labels=18, count=4
        )
        solve = make_timed_solver(problem)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        before = read_memory_megabytes("VmRSS")
        solve()
        working_megabytes, inputs = (
            read_memory_megabytes("VmHWM") - before,
            (problem.unary.nbytes + problem.weights.nbytes) / 1e6,
        )
        seconds = measure_median(solve, 1)[1]
        times = f"{seconds * 1e3:.1f} | {seconds * 1e9 / np.prod(size):.0f}"
        rows.append(f"| {problem.describe()} | {times} | {inputs:.0f} | {working_megabytes:.0f} |")
    print_table("| Four mixed tables | ms | ns a pixel | Inputs, MB | Working memory, MB |", rows)


def benchmark_diverse(source: ModelOutputs) -> str:
    """Compare ten diverse labellings with one labelling, and with ten calls that reuse no flows."""

    def solve_without_flow_reuse(unary: tf.Tensor, **edges: tf.Tensor) -> tf.Tensor:
        return ag.inference.div_m_best(
            lambda costs, previous: ag.ops.alpha_expansion(costs, **edges, initial=previous), unary, 10, 1.0
        )

    problem = source.get_model_energies()
    solvers = ag.ops.alpha_expansion, ag.inference.diverse_labellings, solve_without_flow_reuse
    one, ten, separate = (
        measure_median(make_timed_solver(problem, op=op), 0.7)[1] * 1e3 / len(problem.unary) for op in solvers
    )
    return f"| {problem.describe()} | {one:.2f} | {ten:.1f} | {ten / one:.0f}× | {separate:.1f} |"


def benchmark_training(data_directory: Path, source: ModelOutputs) -> Iterator[str]:
    for stage, (ssvm_seconds, softmax_seconds) in training.measure_step_seconds(
        source.model, ag.data.load(data_directory / source.name)
    ).items():
        times = (
            f"{ssvm_seconds * 1e3:.0f} | {softmax_seconds * 1e3:.0f} | {ssvm_seconds / softmax_seconds:.2f}×"
        )
        yield f"| {source.name}, {source.model.backbone} backbone, {stage} | {times} |"


def plot_speedups(results: dict[str, list[SolverComparison]], path: Path) -> None:
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    for row, group in enumerate(results.values()):
        ratios = [comparison.ratio for comparison in group]
        axes.plot(
            [min(ratios), max(ratios)], [row, row], color="#c5d9bd", linewidth=6, solid_capstyle="round"
        )
        axes.plot(ratios, [row] * len(ratios), "o", color="#2f6b2f", markersize=5)
    ticks = [1, 2, 5, 10, 20, 50, 100, 200]
    axes.set(xscale="log", xlabel="Speed-up over the baseline on one thread. Each dot is a problem.")
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.set_yticks(range(len(results)), list(results))
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.grid(axis="x", color="#e4e4e4")
    axes.axvline(1, color="#555555", linewidth=1)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="+", metavar="DATASET=MODEL")
    parser.add_argument("--plot", type=Path, help="the output path of the plot")
    parser.add_argument(
        "--only", nargs="+", choices=TABLE_NAMES, default=TABLE_NAMES, help="which tables to print"
    )
    arguments = parser.parse_args()
    data_directory, table_names = arguments.data, arguments.only
    sources = [ModelOutputs.load(data_directory, argument) for argument in arguments.models]
    mixed = [
        source for source in sources if source.name == sources[0].name and "weights" in source.outputs[0]
    ]
    if "scaling" in table_names:
        benchmark_scaling(sources[0])
    if "threads" in table_names:
        benchmark_threads(sources[0])
    if "diverse" in table_names:
        header = "| Problem | One, ms a frame | Ten | Ratio | Ten separate calls |"
        print_table(header, [benchmark_diverse(source) for source in mixed])
    if "peers" in table_names:
        results = benchmark_baselines(data_directory, sources)
        if arguments.plot:
            plot_speedups(results, arguments.plot)
    if "training" in table_names:
        rows = [row for source in mixed for row in benchmark_training(data_directory, source)]
        print_table("| Training | Deep SSVM, ms a step | Softmax, ms a step | Ratio |", rows)


if __name__ == "__main__":
    main()
