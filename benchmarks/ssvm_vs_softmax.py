"""Compare the deep SSVM with its softmax baseline, and with itself at zero edge weights, over several seeds.

    python benchmarks/ssvm_vs_softmax.py DATA RUNS [--backbone accurate] [--seeds 0 1 2] [--epochs N] [--objects NAME]

Both get the same network, samples, schedule and unary loss. Finished runs in RUNS are scored and not trained again.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np

import agriseg_tf as ag
from agriseg_tf.inference.predictor import Predictor
from agriseg_tf.metrics import Report


def zero_edge_weights(model: ag.models.DeepSSVM) -> None:
    model.solve_labels = lambda outputs: ag.ops.alpha_expansion(
        **outputs | {"weights": 0 * outputs["weights"]}
    )
    model.predictor = Predictor(model)


def collect_metrics(report: Report, class_index: int) -> list[float]:
    detected_counts = report.objects[class_index, :, 1]
    return [
        100 * report.mean_iou,
        100 * report.boundary_f,
        report.false_specks,
        detected_counts.sum(),
        detected_counts[0],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("runs", type=Path)
    parser.add_argument("--backbone", choices=("accurate", "fast"), default="accurate")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--objects", default="pedestrian", help="the class whose objects are counted")
    parser.add_argument("--split", default="test")
    args = parser.parse_args()

    data, rows = ag.data.load(args.data), defaultdict(list)
    class_index = data.classes.names.index(args.objects)
    for seed in args.seeds:
        for family in ("softmax", "deep-ssvm"):
            settings = ag.training.Settings(family, args.backbone, epochs=args.epochs, seed=seed)
            run = ag.training.train(
                data, args.runs / f"{args.backbone}-{family}-{seed}", settings, resume=True
            )
            # The last epoch, because selecting by a noisy validation score would only add variance.
            model = ag.models.load(run.last)
            rows[family].append(collect_metrics(report := model.report(data, args.split), class_index))
        zero_edge_weights(model)
        rows["deep-ssvm, edges zeroed"].append(collect_metrics(model.report(data, args.split), class_index))

    counts = report.objects[class_index, :, 0]
    print(f"| Model | mIoU | By seed | Boundary F | False specks a frame | Found, of {counts.sum()} ", end="")
    print(f"| Small ones, of {counts[0]} |\n" + "|---" * 7 + "|")
    for name, by_seed in rows.items():
        mean_iou, *rest = np.mean(by_seed, 0)
        cells = [
            f"{mean_iou:.2f}",
            ", ".join(f"{row[0]:.1f}" for row in by_seed),
            *(f"{x:.1f}" for x in rest),
        ]
        print(f"| {name} | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
