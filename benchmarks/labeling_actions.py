"""mIoU against the number of user actions, for answers, for clicks with accepted proposals, and for complete masks.

    python benchmarks/labeling_actions.py DATA WORK [--actions 100 300 1000 3000] [--judge probe|default|none]

The simulated users of labeling_users.py label DATA's `train` frames. `--judge` selects the model that learns from them:

    probe    Logistic regression on the encoder's features, which takes seconds.
    default  `agriseg train` with its defaults, on a dataset that is left in WORK.
    none     No model. The datasets are only written.

With --uncut N, `default` trains on the same answers N times with the graph cut in their filling, and N times without.

Clicks are simulated for each of --regions. For answers, --actions counts examples and answers, and the table adds the
key presses needed to find the examples. The plot is WORK/actions.png.
"""

import argparse
import itertools
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
from labeling_users import SimulatedAnswerer, simulate_clicks, simulate_polygons
from matplotlib.figure import Figure

import agriseg_tf as ag
from agriseg_tf.labeling import AnnotationStore
from agriseg_tf.labeling.annotation_store import UNLABELED
from agriseg_tf.labeling.query_strategy import order_by_bit_reversal
from agriseg_tf.metrics.confusion import compute_confusion_matrix, compute_overall_scores
from agriseg_tf.teaching.linear_probe import (
    PCA_FRAME_COUNT,
    LinearProbe,
    create_feature_reader,
    interpolate_features,
)

# The probe is fitted to about this many pixels of a painted dataset, with rare classes oversampled.
PROBE_PIXEL_COUNT = 20_000


class ProbeEvaluator:
    """Fits a linear probe to a user's labels, and returns its mIoU on `scored_frames`."""

    def __init__(self, dataset, scored_frames, read_features):
        self.read_features, self.class_count = read_features, len(dataset.classes)
        self.probe = LinearProbe(
            map(read_features, order_by_bit_reversal(dataset.frames("train"))[:PCA_FRAME_COUNT])
        )
        self.scored = [
            (self.probe.embed_features(read_features(frame)), frame.mask()) for frame in scored_frames
        ]

    def __call__(self, labels_by_frame):
        rng = np.random.default_rng(0)
        counts = sum(np.bincount(labels.ravel(), minlength=256) for labels in labels_by_frame.values())
        counts = counts[: self.class_count]
        quotas = PROBE_PIXEL_COUNT * counts**0.5 / np.sum(counts**0.5)
        probabilities = np.pad(quotas / np.maximum(counts, 1), (0, 256 - self.class_count))
        embeddings, targets = [], []
        for frame, labels in labels_by_frame.items():
            indices = np.flatnonzero(labels < UNLABELED)
            indices = indices[rng.random(len(indices)) < probabilities[labels.take(indices)]]
            if len(indices):
                pixels = np.stack(np.unravel_index(indices, labels.shape), 1)
                features = interpolate_features(self.read_features(frame), pixels, labels.shape)
                embeddings.append(self.probe.embed_features(features))
                targets.append(labels.take(indices))
        self.probe.fit(np.concatenate(embeddings), np.concatenate(targets), 100)
        confusion = sum(
            compute_confusion_matrix(mask, self.predict_labels(grid, mask.shape), self.class_count)
            for grid, mask in self.scored
        )
        return float(compute_overall_scores(confusion)["mean_iou"])

    def predict_labels(self, embeddings, size):
        class_indices, logits = self.probe.compute_logits(embeddings)
        return class_indices[cv2.resize(logits, size[::-1]).reshape(*size, -1).argmax(2)]


def write_dataset(dataset, labels_by_frame, root):
    """Write the labels as the page would, with symlinks to the dataset's images and other splits."""
    (root / "train/images").mkdir(parents=True)
    for image_path in (Path(frame.name).resolve() for frame in dataset.frames("train")):
        (root / "train/images" / image_path.name).symlink_to(image_path)
    store = AnnotationStore(root, dataset.classes)
    for frame, labels in labels_by_frame.items():
        store.write_labels(store.find_frame(f"train/{Path(frame.name).stem}"), labels)
    for split in ("val", "test"):
        if (dataset.root / split).is_dir():
            (root / split).symlink_to((dataset.root / split).resolve())


def iterate_checkpoints(simulation, budgets, *, count_steps=False):
    """Yield the budget, action count and labels when `simulation` reaches each budget of actions or of steps."""
    budgets = sorted(budgets)
    for step_count, (action_count, labels) in enumerate(simulation, 1):
        if reached := [
            budget for budget in budgets if budget <= (step_count if count_steps else action_count)
        ]:
            yield reached[-1], action_count, labels
            if not (budgets := budgets[len(reached) :]):
                return


def plot_curves(curves, title, path):
    figure = Figure((6, 3.6), dpi=120, layout="constrained")
    axes = figure.subplots()
    for method, points in curves.items():
        axes.semilogx(*zip(*points, strict=True), "o-", label=method)
    axes.set(xlabel="Clicks and keys", ylabel="mIoU", title=title)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("work", type=Path)
    parser.add_argument("--actions", type=int, nargs="+", default=[100, 300, 1000, 3000])
    parser.add_argument("--ways", nargs="+", default=["answers", "clicks", "masks"])
    parser.add_argument("--regions", type=int, nargs="+", default=[100, 300, 1000])
    parser.add_argument("--judge", choices=("probe", "default", "none"), default="probe")
    parser.add_argument("--split", default="test")
    parser.add_argument("--every", type=int, default=1, help="the probe is scored on every Nth frame")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, help="for --judge default")
    parser.add_argument("--uncut", type=int, default=0, metavar="N")
    args = parser.parse_args()

    def train_and_score(root, cut, seed):
        filled = ag.teaching.filled_in(ag.data.load(root), cut=cut)
        settings = ag.training.Settings(seed=seed, epochs=args.epochs)
        run = ag.training.train(filled, f"{root}_{'cut' if cut else 'uncut'}_{seed}", settings)
        return ag.models.load(run.path).report(dataset, args.split).mean_iou

    dataset, read_features = ag.data.load(args.data), create_feature_reader()
    frames, class_count = dataset.frames("train"), len(dataset.classes)
    simulations = {
        "answers": SimulatedAnswerer(frames, read_features, class_count, args.seed),
        **{
            f"clicks, {count} regions": simulate_clicks(frames, read_features, class_count, count)
            for count in args.regions
        },
        "masks": simulate_polygons(frames),
    }
    scored_frames = dataset.frames(args.split)[:: args.every]
    evaluate_probe = ProbeEvaluator(dataset, scored_frames, read_features) if args.judge == "probe" else None
    curves = defaultdict(list)
    print("| Method | Actions | Frames | mIoU |\n|---|--:|--:|--:|")
    for method, simulation in simulations.items():
        if method.split(",")[0] not in args.ways:
            continue
        checkpoints = iterate_checkpoints(simulation, args.actions, count_steps=method == "answers")
        for budget, action_count, labels_by_frame in checkpoints:
            root, score = args.work / f"{method.replace(', ', '_').replace(' ', '_')}_{budget}", np.nan
            if evaluate_probe:
                score = evaluate_probe(labels_by_frame)
            else:
                write_dataset(dataset, labels_by_frame, root)
            if args.judge == "default":
                score = train_and_score(root, True, args.seed)
            curves[method].append((action_count, 100 * score))
            frame_count = sum(np.any(labels != UNLABELED) for labels in labels_by_frame.values())
            print(f"| {method} | {action_count} | {frame_count} | {100 * score:.1f} |", flush=True)
            if args.judge == "default" and method == "answers":
                seeds = range(args.seed, args.seed + args.uncut)
                for seed, cut in list(itertools.product(seeds, (True, False)))[1:]:
                    name, score = (
                        f"{method}, seed {seed}{', uncut' * (not cut)}",
                        train_and_score(root, cut, seed),
                    )
                    print(f"| {name} | {action_count} | {frame_count} | {100 * score:.1f} |", flush=True)
    if args.judge != "none":
        args.work.mkdir(parents=True, exist_ok=True)
        title = f"{dataset.root.name} {args.split}, with the {args.judge} model"
        plot_curves(curves, title, args.work / "actions.png")


if __name__ == "__main__":
    main()
