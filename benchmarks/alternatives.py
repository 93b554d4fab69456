"""Measure how well the disagreement of a deep SSVM's alternatives detects its wrong pixels, and what they cost.

    python benchmarks/alternatives.py DEEP_SSVM DATA --softmax SOFTMAX
    python benchmarks/alternatives.py DEEP_SSVM DATA --speed

AUROC is the probability that a wrong pixel has a higher uncertainty than a correct one, with ties counted as a half.
It covers all non-void pixels of the split at the masks' size, and each model is scored on its own errors.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from agriseg_cli.startup import start_tensorflow

COUNT = 10
# Uncertainties from 0 to 1 are counted in this many bins, uniform in their fourth root, since most are near 0.
BINS = 4096
TIMED_FRAMES = 8


def compute_auroc(correct: np.ndarray, wrong: np.ndarray) -> float:
    """Return the AUROC from the counts of correct and of wrong pixels in each bin of increasing uncertainty."""
    return float(wrong @ (np.cumsum(correct) - correct / 2) / (wrong.sum() * correct.sum()))


def report_accuracy(
    model: Any, baseline_path: str | None, data: Any, split: str, diversities: list[float]
) -> None:
    import tensorflow as tf

    from agriseg_tf.classes import VOID
    from agriseg_tf.inference import disagreement, diverse_labellings
    from agriseg_tf.models import load

    def compute_entropy(outputs: dict, size: tuple[int, int]) -> tf.Tensor:
        log_probabilities = tf.nn.log_softmax(-outputs["unary"])
        on_grid = -tf.reduce_sum(tf.exp(log_probabilities) * log_probabilities, -1, keepdims=True) / np.log(
            log_probabilities.shape[-1]
        )
        return tf.image.resize(on_grid, size)[..., 0]

    counts: dict[str, np.ndarray] = {}

    def add_counts(name: str, masks: np.ndarray, labels: np.ndarray, uncertainty: np.ndarray) -> None:
        bins = (np.clip(uncertainty, 0, 1) ** 0.25 * (BINS - 1)).astype(int) + BINS * (
            np.asarray(labels) != masks
        )
        counts[name] = counts.get(name, 0) + np.bincount(bins[masks != VOID], minlength=2 * BINS).reshape(
            2, -1
        )

    network = tf.function(model, reduce_retracing=True)
    for inputs, masks in model.create_frame_batches(data, split, 1).as_numpy_iterator():
        outputs, size = network(inputs), masks.shape[1:]
        for diversity in diversities:
            labellings = diverse_labellings(**outputs, count=COUNT, diversity=diversity)
            labels = np.stack(
                [
                    model.create_postprocessor(outputs, nodes).compute_labels(size)
                    for nodes in tf.unstack(labellings, axis=1)
                ],
                1,
            )
            add_counts(
                f"Disagreement of {COUNT} alternatives, λ = {diversity:g}",
                masks,
                labels[:, 0],
                disagreement(labels),
            )
        add_counts("Entropy of the deep SSVM's unaries", masks, labels[:, 0], compute_entropy(outputs, size))
    if baseline_path:
        baseline = load(baseline_path)
        network = tf.function(baseline, reduce_retracing=True)
        for inputs, masks in baseline.create_frame_batches(data, split, 1).as_numpy_iterator():
            outputs, size = network(inputs), masks.shape[1:]
            labels = baseline.create_postprocessor(outputs).compute_labels(size)
            add_counts("Entropy of the softmax baseline", masks, labels, compute_entropy(outputs, size))

    print(
        "| Uncertainty | AUROC | Wrong pixels | Uncertain pixels | Uncertain among the wrong |"
        "\n|---|--:|--:|--:|--:|"
    )
    for name, (correct, wrong) in counts.items():
        total = correct.sum() + wrong.sum()
        fractions = wrong.sum() / total, 1 - (correct[0] + wrong[0]) / total, 1 - wrong[0] / wrong.sum()
        cells = " | ".join(f"{fraction:.1%}" for fraction in fractions)
        print(f"| {name} | {compute_auroc(correct, wrong):.3f} | {cells} |")


def report_speed(model: Any, data: Any, split: str, diversity: float) -> None:
    import tensorflow as tf

    from agriseg_tf.inference import diverse_labellings

    def measure_milliseconds(function: Callable[[Any], object], inputs: list) -> float:
        function(inputs[0])
        times = []
        for argument in inputs:
            start = time.perf_counter()
            function(argument)
            times.append(time.perf_counter() - start)
        return 1000 * float(np.median(times))

    frames = data.frames(split)
    images = [frame.image()[None] for frame in frames[:: -(-len(frames) // TIMED_FRAMES)]]
    energies = list(map(tf.function(model), map(tf.constant, images)))
    solve = tf.function(
        lambda outputs, count: diverse_labellings(**outputs, count=count, diversity=diversity)
    )
    grid = "×".join(map(str, energies[0]["unary"].shape[1:3]))
    rows = {
        f"Solving the {grid} grid": (
            measure_milliseconds(lambda outputs: solve(outputs, 1), 3 * energies),
            measure_milliseconds(lambda outputs: solve(outputs, COUNT), 3 * energies),
        ),
        "From pixels to labels": (
            measure_milliseconds(model.predict_on_batch, images),
            measure_milliseconds(lambda image: model.alternatives(image, COUNT, diversity), images),
        ),
    }
    print(
        f"| Median of {len(images)} frames | One labelling | {COUNT} labellings | Ratio |\n|---|--:|--:|--:|"
    )
    for name, (single, multiple) in rows.items():
        print(f"| {name} | {single:.1f} ms | {multiple:.1f} ms | {multiple / single:.1f}× |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a deep SSVM's run directory or .keras file")
    parser.add_argument("data", help="a dataset directory")
    parser.add_argument("--softmax", help="the softmax model to compare with")
    parser.add_argument("--split", default="test")
    parser.add_argument("--diversity", type=float, nargs="+", help="default: that of `alternatives`")
    parser.add_argument("--speed", action="store_true", help="measure time instead of AUROC")
    args = parser.parse_args()
    start_tensorflow()
    import agriseg_tf as ag
    from agriseg_tf.inference.divmbest import DEFAULT_DIVERSITY

    model, data = ag.models.load(args.model), ag.data.load(args.data)
    diversities = args.diversity or [DEFAULT_DIVERSITY]
    if args.speed:
        for diversity in diversities:
            report_speed(model, data, args.split, diversity)
    else:
        report_accuracy(model, args.softmax, data, args.split, diversities)


if __name__ == "__main__":
    main()
