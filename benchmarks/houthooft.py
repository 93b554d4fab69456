"""The two comparisons of Houthooft's paper, each with and without transfer learning.

    python benchmarks/houthooft.py DATA -o DIR [--only COMPARISON] [--split test] [--epochs N] [--image-size HxW]

It trains eight models into run directories in DIR, as `agriseg train` would. A finished run is reused, and an
interrupted one is resumed. It prints the scores, and draws each comparison's confusion matrices into DIR/figures.
The time is the median CPU time, over all threads, to label one 640×320 frame.
"""

import argparse
import time
from pathlib import Path

import cv2
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg

import agriseg_tf as ag
from agriseg_cli.arguments import parse_size

# Each model's title, with its run directory and the options that train it.
COMPARISONS = {
    "superpixel-against-autoencoder": {
        "Superpixel SSVM": ("superpixel-ssvm", {"model": "superpixel-ssvm"}),
        "Autoencoder": ("autoencoder", {"model": "autoencoder"}),
    },
    "deep-ssvm-against-softmax": {
        "Deep SSVM": ("paper-deep-ssvm", {"model": "deep-ssvm", "backbone": "paper"}),
        "Softmax baseline": ("paper-softmax", {"model": "softmax", "backbone": "paper"}),
    },
}
HEADER = "Model", "Transfer", "Precision", "Recall", "Pixel accuracy", "mIoU", "False specks", "CPU ms"
TIMED_FRAMES = 5


def measure_cpu_milliseconds(model, frames) -> float:
    seconds = []
    # The first call traces the model.
    for frame in (frames[0], *frames[:TIMED_FRAMES]):
        image = cv2.resize(frame.image(), (640, 320))[None]
        start = time.process_time()
        model.predict_on_batch(image)
        seconds.append(time.process_time() - start)
    return 1000 * float(np.median(seconds[1:]))


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_scores(title: str, transfer: bool, report, milliseconds: str) -> None:
    means = report.mean_precision, report.mean_recall, report.pixel_accuracy, report.mean_iou
    percentages = (f"{100 * mean:.1f}" for mean in means)
    print_row(title, "yes" if transfer else "no", *percentages, f"{report.false_specks:.1f}", milliseconds)


def draw_confusions(path: Path, reports: dict) -> None:
    """Write a row for each model: precision on the left, recall on the right."""

    def render_panel(title: str, normalize: str) -> np.ndarray:
        figure = ag.plot.confusion(reports[title], normalize)
        figure.suptitle(title, weight="bold")
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        return np.asarray(canvas.buffer_rgba())[..., :3]

    rows = [np.hstack([render_panel(title, "precision"), render_panel(title, "recall")]) for title in reports]
    ag.data.write_image(path, np.vstack(rows))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")
    parser.add_argument("--only", choices=COMPARISONS, help="default: both comparisons")
    parser.add_argument("--split", default="test")
    parser.add_argument("--epochs", type=int, help="default: each model's default")
    parser.add_argument(
        "--image-size", type=parse_size, metavar="HxW", help="default: each model's in the paper"
    )
    args = parser.parse_args(argv)
    data = ag.data.load(args.data)
    frames = data.frames(args.split)

    print_row(*HEADER)
    print("|---" * len(HEADER) + "|")
    for comparison in [args.only] if args.only else COMPARISONS:
        for transfer, suffix in ((False, ""), (True, "-transfer")):
            reports = {}
            for title, (directory, options) in COMPARISONS[comparison].items():
                settings = ag.training.Settings(
                    **options, transfer=transfer or None, epochs=args.epochs, image_size=args.image_size
                )
                run = ag.training.train(data, args.output / f"{directory}{suffix}", settings, resume=True)
                model = ag.models.load(run.best)
                if isinstance(model, ag.models.SuperpixelSSVM):
                    print_scores(
                        "Unary CNN alone", transfer, model.without_ssvm().report(data, args.split), "–"
                    )
                report = reports[title + ", with transfer" * transfer] = model.report(data, args.split)
                print_scores(title, transfer, report, f"{measure_cpu_milliseconds(model, frames):.0f}")
            draw_confusions(args.output / "figures" / f"{comparison}{suffix}.png", reports)


if __name__ == "__main__":
    main()
