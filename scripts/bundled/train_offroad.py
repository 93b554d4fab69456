"""Train the bundled model `offroad` from an earlier release of it, on YCOR and on pseudo-labels from `farm`.

See agriseg_tf/bundled/README.md.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import keras
import numpy as np
import sources
from class_sets import OFFROAD, convert_to_mask, convert_to_offroad, encode_names
from encoding import PseudoLabeler
from pasting import ObjectPaster
from sampling import CropSampler, SampleFunction, create_targets, jitter_colors
from sources import AnnotatedImage, resize_nearest
from tqdm import tqdm
from training import SAFETY_NOTICE, add_logit_offsets, create_parser, fine_tune_model, publish_model

import agriseg_tf as ag
from agriseg_tf.classes import VOID

STEP_COUNT, BATCH_SIZE, LEARNING_RATE = 1100, 8, 2e-3
WORKING_SIZE, CROP_SIZE = (192, 352), (160, 224)
SOURCE_PROBABILITIES = {"ycor": 0.42, "outdoor": 0.25, "fields": 0.28, "vegann": 0.04, "soy": 0.01}
#: Chosen on the `val` splits of `outdoor`, `fields` and `ycor`.
LOGIT_OFFSETS = {"person": 0.25, "animal": 0.5, "obstacle": 1.0, "puddle": 1.5, "crop": -0.3}

_GRID_STRIDE = 4
# Every image is stretched to the size of a YCOR frame, which has the aspect ratio of the working size.
_CANVAS_SIZE = 340, 640
_ZOOMS = 0.75, 1.6
_PASTE_COUNT, _PASTE_PROBABILITY = 2, 0.35
# This fraction of the crops joins two images along a line, so that a class does not depend on a dataset's look.
_SPLICE_PROBABILITY = 0.15
_CALIBRATION_FRAME_STEP = 30


def create_training_images(data: Path, vegann: Path, labeler: PseudoLabeler) -> list[AnnotatedImage]:
    """Return all training images, with bit fields over the classes of `offroad`."""
    images = [
        *map(labeler.narrow_classes, tqdm(sources.read_fields(data), "Pseudo-labelling", disable=None)),
        *sources.read_outdoor(data),
        *sources.read_soy(data),
        *sources.read_vegann(vegann),
    ]
    images = [replace(annotated, bits=convert_to_offroad(annotated.bits)) for annotated in images]

    table = np.zeros(VOID + 1, np.uint16)
    table[: len(OFFROAD)] = 1 << np.arange(len(OFFROAD))
    # YCOR's void is mostly the vehicle's own bonnet.
    table[VOID] = encode_names(OFFROAD, set(OFFROAD.names) - {"person", "animal", "crop"})
    for path in sources.list_images(data / "ycor"):
        bits = table[sources.read_ycor_mask(path)]
        images.append(AnnotatedImage("ycor", path.stem, ag.data.read_image(path), bits))
    return images


def create_sample_function(images: Sequence[AnnotatedImage]) -> SampleFunction:
    """Return a function that draws random augmented crops of `images`."""
    paster = ObjectPaster([annotated for annotated in images if annotated.source in ("outdoor", "fields")])
    stretched = [
        replace(x, image=cv2.resize(x.image, _CANVAS_SIZE[::-1]), bits=resize_nearest(x.bits, _CANVAS_SIZE))
        for x in images
    ]
    sampler = CropSampler(stretched, SOURCE_PROBABILITIES, len(OFFROAD))
    return functools.partial(_draw_sample, sampler, stretched, paster)


def _draw_sample(
    sampler: CropSampler, images: Sequence[AnnotatedImage], paster: ObjectPaster, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    pixels, bits = _draw_crop(sampler, images, rng)
    if rng.random() < _SPLICE_PROBABILITY:
        other_pixels, other_bits = _draw_crop(sampler, images, rng)
        rows, columns = np.ogrid[: CROP_SIZE[0], : CROP_SIZE[1]]
        is_other = columns - CROP_SIZE[1] * rng.uniform(0.3, 0.7) > rng.normal() * (rows - CROP_SIZE[0] / 2)
        pixels, bits = (
            np.where(is_other[..., None], other_pixels, pixels),
            np.where(is_other, other_bits, bits),
        )
    for _ in range(rng.binomial(_PASTE_COUNT, _PASTE_PROBABILITY)):
        paster.paste_object(pixels, bits, rng)
    # A node's centre is between two pixels. It takes either, so that labels are not shifted on average.
    top, left = rng.integers(_GRID_STRIDE // 2 - 1, _GRID_STRIDE // 2 + 1, 2)
    return {"pixels": pixels, **create_targets(bits[top::_GRID_STRIDE, left::_GRID_STRIDE], len(OFFROAD))}


def _draw_crop(
    sampler: CropSampler, images: Sequence[AnnotatedImage], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    index, position = sampler.sample_position(rng)
    annotated, zoom = images[index], np.exp(rng.uniform(*np.log(_ZOOMS)) + rng.uniform(-0.1, 0.1, 2))
    step = np.divide(_CANVAS_SIZE, WORKING_SIZE) / zoom
    extent = step * CROP_SIZE
    slack = _CANVAS_SIZE - extent
    corner = position * _CANVAS_SIZE - extent * rng.uniform(0.2, 0.8, 2)
    origin = corner.clip(np.minimum(slack, 0), np.maximum(slack, 0)) + (step - 1) / 2
    matrix = np.array([[step[1], 0, origin[1]], [0, step[0], origin[0]]])
    if rng.random() < 0.5:
        matrix[0] = -step[1], 0, origin[1] + extent[1] - step[1]
    warp = functools.partial(cv2.warpAffine, M=matrix, dsize=CROP_SIZE[::-1], borderMode=cv2.BORDER_REFLECT)
    pixels = warp(annotated.image, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    # `fields` is small, and photos of fields are often taken in coloured light.
    pixels = jitter_colors(pixels, rng, tint=0.2 if annotated.source == "fields" else 0.08)
    return pixels, warp(annotated.bits, flags=cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP)


def read_calibration_pairs(data: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return held-out images with masks over the classes of `offroad`."""
    outdoor = sources.read_outdoor(data, calibration=True)
    ycor_paths = sources.list_images(data / "ycor", "val")[::_CALIBRATION_FRAME_STEP]
    return [
        *((annotated.image, convert_to_mask(convert_to_offroad(annotated.bits))) for annotated in outdoor),
        *((ag.data.read_image(path), sources.read_ycor_mask(path)) for path in ycor_paths),
    ]


def main() -> None:
    parser = create_parser(__doc__, STEP_COUNT)
    parser.add_argument("--init", default="offroad", help="the initial weights (default: offroad)")
    args = parser.parse_args()
    keras.utils.set_random_seed(0)

    images = create_training_images(args.data, args.vegann, PseudoLabeler(ag.models.load("farm")))
    model = fine_tune_model(
        ag.models.load(args.init),
        OFFROAD,
        create_sample_function(images),
        step_count=args.steps,
        batch_size=BATCH_SIZE,
        learning_rate=LEARNING_RATE,
        backbone="fast",
        image_size=WORKING_SIZE,
    )
    add_logit_offsets(model, LOGIT_OFFSETS)
    notice = SAFETY_NOTICE.format("offroad")
    publish_model(model, "offroad", notice, (x.image for x in images), read_calibration_pairs(args.data))


if __name__ == "__main__":
    main()
