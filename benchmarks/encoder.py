"""Measure DINOv2's CPU time per frame with tiles and bfloat16, and each variant's similarity to the exact features.

python benchmarks/encoder.py IMAGE [--areas 1 2 4]
"""

import argparse
import time
from functools import partial

import numpy as np
import tensorflow as tf

from agriseg_tf.backbones import DinoV2
from agriseg_tf.data import read_image
from agriseg_tf.models import BACKBONES
from agriseg_tf.resizing import fit_size_to_area, resize_images

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("image")
    parser.add_argument("--areas", type=float, nargs="+", default=[1, 4], help="as multiples of the default")
    args = parser.parse_args()
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    image, default_size, encoders = (
        read_image(args.image),
        BACKBONES["accurate"].size,
        [DinoV2(), DinoV2(tiled=True)],
    )
    for encoder in encoders:
        encoder.load()
    variants = {
        f"{'Tiled' if encoder.tiled else 'Global'}, {precision}": partial(encoder, precision=precision)
        for encoder in encoders
        for precision in ("float32", "bfloat16")
    }
    print("| Working size | Attention | Seconds | Ratio | Cosine of the features |\n|---|---|--:|--:|--:|")
    for area in args.areas:
        size = fit_size_to_area(image.shape[:2], area * default_size.area, default_size.multiple)
        images = resize_images(tf.constant(image[None]), size)
        traced = [tf.function(variant, autograph=False) for variant in variants.values()]
        features, seconds = [encode(images) for encode in traced], []
        for encode in traced * (3 if area < 2 else 1):
            start = time.process_time()
            encode(images)
            seconds.append(time.process_time() - start)
        min_seconds = np.reshape(seconds, (-1, len(traced))).min(0)
        for name, variant_features, elapsed in zip(variants, features, min_seconds, strict=True):
            cosine = np.mean(features[0] * variant_features)
            print(
                f"| {size[0]}×{size[1]} | {name} | {elapsed:.2f} | {elapsed / min_seconds[0]:.2f} | {cosine:.3f} |"
            )
