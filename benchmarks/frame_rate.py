"""Measure frames per second of `predict_on_batch` at batch size 1, from uint8 pixels to labels of the same size.

python benchmarks/frame_rate.py MODEL... --data DATA [--size 320x640] [--frames 50]
"""

import argparse
import time

import cv2
import numpy as np

import agriseg_tf as ag
from agriseg_cli.arguments import parse_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--data", required=True)
    parser.add_argument("--size", type=parse_size, default=(320, 640))
    parser.add_argument("--frames", type=int, default=50)
    args = parser.parse_args()

    frames = ag.data.load(args.data).frames("val")
    indices = np.linspace(0, len(frames) - 1, args.frames).astype(int)
    images = [cv2.resize(frames[index].image(), args.size[::-1])[None] for index in indices]
    for name in args.models:
        model, seconds = ag.models.load(name), []
        model.predict_on_batch(images[0])
        for image in images:
            start = time.perf_counter()
            model.predict_on_batch(image)
            seconds.append(time.perf_counter() - start)
        median, percentile_95 = 1000 * np.percentile(seconds, [50, 95])
        print(
            f"{name}: {1 / np.mean(seconds):.1f} fps; median {median:.1f} ms, 95% under {percentile_95:.1f}"
        )


if __name__ == "__main__":
    main()
