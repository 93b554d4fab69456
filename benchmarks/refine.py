"""The accuracy gain and time of `inference.refine` and of pydensecrf on a model's probabilities.

    pip install pydensecrf2
    python benchmarks/refine.py DATA MODEL... [--split test] [--frames 40]

pydensecrf runs five steps, at the settings of its README and at DeepLab's. Times are CPU time on one thread.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import cv2
import numpy as np
import tensorflow as tf
from pydensecrf import densecrf

import agriseg_tf as ag
from agriseg_tf.data.splits import sample_evenly
from agriseg_tf.metrics.confusion import compute_confusion_matrix, compute_overall_scores


def select_argmax(image: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    return cv2.resize(probabilities, image.shape[1::-1]).argmax(-1)


def run_dense_crf(
    image: np.ndarray, probabilities: np.ndarray, spatial_sigma: int, color_sigma: int, weight: int
) -> np.ndarray:
    (height, width), class_count = image.shape[:2], probabilities.shape[-1]
    costs = -np.log(cv2.resize(probabilities, (width, height)).clip(1e-5))
    field = densecrf.DenseCRF2D(width, height, class_count)
    field.setUnaryEnergy(np.ascontiguousarray(costs.reshape(-1, class_count).T))
    field.addPairwiseGaussian(3, 3)
    field.addPairwiseBilateral(spatial_sigma, color_sigma, image.copy(), weight)
    return np.argmax(field.inference(5), 0).reshape(height, width)


METHODS: dict[str, Callable] = {
    "None": select_argmax,
    "`refine`": ag.inference.refine,
    "pydensecrf, its README's settings": partial(run_dense_crf, spatial_sigma=80, color_sigma=13, weight=10),
    "pydensecrf, DeepLab's": partial(run_dense_crf, spatial_sigma=67, color_sigma=3, weight=4),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--split", default="test")
    parser.add_argument("--frames", type=int, default=40)
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    tf.config.threading.set_intra_op_parallelism_threads(1)
    data = ag.data.load(arguments.data)
    frames = sample_evenly(data.frames(arguments.split), arguments.frames)
    images, masks = [frame.image() for frame in frames], [frame.mask() for frame in frames]

    print("| Model | Refined by | mIoU | Pixel accuracy | ms a frame |\n|---|---|--:|--:|--:|")
    for path in arguments.models:
        network = tf.function(ag.models.load(path), autograph=False)
        outputs = [tf.nn.softmax(-network(image[None])["unary"][0]).numpy() for image in images]
        for name, method in METHODS.items():
            counts, times = 0, []
            for image, mask, probabilities in zip(images, masks, outputs, strict=True):
                start = time.process_time()
                labels = np.int32(method(image, probabilities))
                times.append(time.process_time() - start)
                counts += compute_confusion_matrix(np.int32(mask[None]), labels[None], len(data.classes))
            scores = compute_overall_scores(counts)
            percentages = 100 * scores["mean_iou"], 100 * scores["pixel_accuracy"]
            print(
                f"| {path} | {name} | {percentages[0]:.1f} | {percentages[1]:.1f} | {np.median(times) * 1e3:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
