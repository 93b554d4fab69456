"""Compare `ops.superpixels` with scikit-image's SLIC: quality against a dataset's masks, and CPU time for one frame.

    python benchmarks/slic.py DATA [--split val] [--frames 10] [--counts 300 1000 2000]

Both run 10 iterations at compactness 10. Neither returns exactly the count requested, and more regions
score higher, so the op's `count` is the number that scikit-image returned for that frame, which it never exceeds.
"""

import argparse
import time

import numpy as np
from scipy import ndimage
from skimage.segmentation import slic

TOLERANCE = 2
REPEATS = 2
VOID = 255


def find_boundaries(labels):
    is_boundary = np.zeros(labels.shape, bool)
    is_boundary[:-1] |= labels[:-1] != labels[1:]
    is_boundary[:, :-1] |= labels[:, :-1] != labels[:, 1:]
    return is_boundary


def compute_boundary_recall(regions, mask):
    """Compute the fraction of the mask's boundary pixels within TOLERANCE pixels of a region boundary."""
    return ndimage.maximum_filter(find_boundaries(regions), 2 * TOLERANCE + 1)[find_boundaries(mask)].mean()


def compute_achievable_accuracy(regions, mask):
    """Compute the pixel accuracy if each region takes its most frequent class."""
    is_labelled = mask != VOID
    counts = np.bincount(regions[is_labelled] * 256 + mask[is_labelled], minlength=256 * (regions.max() + 1))
    return counts.reshape(-1, 256).max(1).sum() / is_labelled.sum()


def measure_segmenter(segment, image, mask, count):
    seconds = []
    for _ in range(REPEATS):
        start = time.process_time()
        regions = segment(image, count)
        seconds.append(time.process_time() - start)
    scores = compute_boundary_recall(regions, mask), compute_achievable_accuracy(regions, mask)
    return regions.max() + 1, *np.multiply(100, scores), 1000 * min(seconds)


def print_comparison(segment, pairs, counts):
    def run_baseline(image, count):
        return slic(image, count, compactness=10, max_num_iter=10, start_label=0)

    print(
        "| Requested | SLIC | Regions | Boundary recall | Achievable accuracy | CPU ms | Speed |\n"
        + "|---" * 7
        + "|"
    )
    for count in counts:
        baseline_rows = [measure_segmenter(run_baseline, *pair, count) for pair in pairs]
        agriseg_rows = [
            measure_segmenter(segment, *pair, int(row[0]))
            for pair, row in zip(pairs, baseline_rows, strict=True)
        ]
        for name, rows in (("scikit-image", baseline_rows), ("agriseg", agriseg_rows)):
            regions, recall, accuracy, milliseconds = np.mean(rows, 0)
            speed = np.mean(baseline_rows, 0)[-1] / milliseconds
            print(
                f"| {count} | {name} | {regions:.0f} | {recall:.1f} | {accuracy:.1f} | "
                f"{milliseconds:.1f} | {speed:.1f}× |"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--split", default="val")
    parser.add_argument("--frames", type=int, default=10)
    parser.add_argument("--counts", type=int, nargs="+", default=[300, 1000, 2000])
    args = parser.parse_args()

    import agriseg_tf as ag

    frames = ag.data.load(args.data).frames(args.split)
    sampled_frames = [frames[index] for index in np.linspace(0, len(frames) - 1, args.frames).astype(int)]
    pairs = [(frame.image(), frame.mask()) for frame in sampled_frames]
    print_comparison(
        lambda image, count: ag.ops.superpixels(image[None], count).numpy()[0], pairs, args.counts
    )


if __name__ == "__main__":
    main()
