"""Train the bundled model `plants` from ImageNet weights. See agriseg_tf/bundled/README.md."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path

import cv2
import keras
import numpy as np
import sources
import tensorflow as tf
from class_sets import PLANTS
from sampling import create_batches, jitter_colors
from training import create_parser, freeze_slow_layers, publish_model

import agriseg_tf as ag
from agriseg_tf.classes import VOID
from agriseg_tf.data.splits import sample_evenly
from agriseg_tf.layers import ConvNorm
from agriseg_tf.models.optimizers import AnnealedMuon
from agriseg_tf.models.weight_transfer import get_weighted_layers

type LabeledImage = tuple[np.ndarray, np.ndarray]

STEP_COUNT, LEARNING_RATE = 2400, 3e-3
#: (steps as a fraction of `--steps`, crop side, batch size). Small crops give diverse batches, but every node of
#: their coarsest feature map sees the zero padding, so the network then fails in the centre of a large image.
WARMUP_PHASE, FINE_TUNING_PHASES = (0.3, 192, 8), [(0.8, 192, 8), (1.0, 352, 3)]
#: VegAnn, soy, and scenes with sky, people and machines.
SOURCE_PROBABILITIES = 0.93, 0.04, 0.03
NOTICE = (
    "plants separates vegetation from soil and residue. It does not detect people or obstacles, and does not tell "
    "crop from weeds. It was trained on VegAnn (Madec et al.), COCO and COCO-Stuff, and Yamaha-CMU Off-Road "
    "(Maturana et al.), all CC BY, and on GrowingSoy (Steinmetz et al.; MIT)."
)

# This fraction of the crops is shrunk and foreshortened, like distant ground seen at a slant.
_DISTANT_PROBABILITY = 0.15
_DISTANT_SCALES, _NEAR_SCALES = (0.1, 0.55), (0.6, 1.15)
# Each pixel of a shrunk image is a plant if its vegetation fraction exceeds a random threshold in this range. So the
# predicted probability rises with that fraction, also for seedlings that are smaller than a pixel.
_PLANT_FRACTION_THRESHOLDS = 0.05, 0.7
_ENCODER_LEARNING_RATE_FACTOR, _DECODER_LEARNING_RATE_FACTOR = 0.06, 0.3
_CALIBRATION_IMAGE_COUNT = 60


class SubgridSoftmax(ag.models.Softmax):
    """Computes the loss on logits upsampled by 2, as prediction does, so that outlines can fall between nodes."""

    def compute_frame_losses(self, masks: tf.Tensor, outputs: dict[str, tf.Tensor]) -> tf.Tensor:
        unary = tf.image.resize(outputs["unary"], 2 * np.array(outputs["unary"].shape[1:3]))
        return super().compute_frame_losses(masks, {"unary": unary})


def read_relabeled(
    root: Path, soil: Sequence[str], plant: Sequence[str], frame_step: int = 1
) -> list[LabeledImage]:
    """Read the training split of `root` with its classes merged into `soil` and `plant`. Any other is void."""
    classes, table = ag.classes.ClassSet.read(root / "classes.csv"), np.full(VOID + 1, VOID, np.uint8)
    for index, names in enumerate((soil, plant)):
        table[[classes.ids[classes.names.index(name)] for name in names]] = index
    masks = {path: table[sources.read_class_ids(path)] for path in sources.list_images(root)[::frame_step]}
    return [(ag.data.read_image(path), mask) for path, mask in masks.items() if np.mean(mask != VOID) > 0.3]


def read_training_images(data: Path, vegann: Path) -> list[list[LabeledImage]]:
    """Read the images of each source, in the order of `SOURCE_PROBABILITIES`."""
    not_vegetation = "person", "animal", "vehicle", "building", "paving", "water", "sky"
    return [
        [sources.read_vegann_pair(vegann, row) for row in sources.list_vegann_rows(vegann, "Training")],
        read_relabeled(data / "soy", ["soil"], ["amaranth", "grass weed", "soy"]),
        read_relabeled(data / "outdoor", not_vegetation, ["tree"])
        + read_relabeled(data / "ycor", ["sky", "smooth trail"], ["high vegetation"], 8),
    ]


def draw_crop(
    images_by_source: Sequence[Sequence[LabeledImage]], side: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return a random augmented crop, as a sample."""
    images = images_by_source[rng.choice(len(SOURCE_PROBABILITIES), p=SOURCE_PROBABILITIES)]
    image, mask = images[rng.integers(len(images))]
    is_distant = rng.random() < _DISTANT_PROBABILITY
    if is_distant:
        # Seedlings are the hard case, so take the sparser of two images.
        image, mask = min(
            (image, mask), images[rng.integers(len(images))], key=lambda x: np.mean(x[1][::8] == 1)
        )
    scale = np.exp(rng.uniform(*np.log(_DISTANT_SCALES if is_distant else _NEAR_SCALES)))
    scales = scale * np.array([1, np.exp(rng.uniform(-0.9, 0) if is_distant else rng.uniform(-0.2, 0.2))])
    if is_distant:
        image, mask = _shrink_pair(image, mask, scales, rng)
    image, mask = _crop_pair(image, mask, np.ones(2) if is_distant else scales, side, rng)
    if rng.random() < (0.5 if is_distant else 0.15):
        image = _reduce_quality(image, rng)
    direction, quarter_turns = rng.choice([1, -1]), rng.integers(4) * rng.integers(2)
    return {
        "pixels": np.rot90(jitter_colors(image, rng)[:, ::direction], quarter_turns),
        "mask": np.rot90(mask[:, ::direction], quarter_turns),
    }


def _shrink_pair(
    image: np.ndarray, mask: np.ndarray, scales: np.ndarray, rng: np.random.Generator
) -> LabeledImage:
    size = np.maximum(np.round(scales * mask.shape[::-1]), 8).astype(int).tolist()
    fractions = cv2.resize(np.float32(mask == 1), size, interpolation=cv2.INTER_AREA)
    is_void = sources.resize_nearest(mask, size[::-1]) == VOID
    is_plant = fractions > rng.uniform(*_PLANT_FRACTION_THRESHOLDS, fractions.shape)
    shrunk_mask = np.where(is_void, VOID, is_plant).astype(np.uint8)
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA), shrunk_mask


def _crop_pair(
    image: np.ndarray, mask: np.ndarray, scales: np.ndarray, side: int, rng: np.random.Generator
) -> LabeledImage:
    """Crop at the (x, y) `scales`. An image that is smaller than the crop is continued by reflection."""
    slack = mask.shape[::-1] - side / scales
    # Clipping samples the image's border about as often as its interior.
    corner = np.round(slack * rng.uniform(-0.15, 1.15, 2).clip(0, 1))
    matrix = np.column_stack([np.diag(1 / scales), corner + (1 / scales - 1) / 2])
    warp = functools.partial(cv2.warpAffine, M=matrix, dsize=(side, side), borderMode=cv2.BORDER_REFLECT)
    return (
        warp(image, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP),
        warp(mask, flags=cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP),
    )


def _reduce_quality(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Imitate a small JPEG file that the model enlarges."""
    side = int(len(image) / rng.uniform(1.3, 2.5))
    small = cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA)
    _, encoded = cv2.imencode(".jpg", small[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(50, 96))])
    return cv2.resize(cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB), image.shape[:2])


def freeze_statistics(model: SubgridSoftmax) -> None:
    """Freeze batch normalization, since plant cover varies widely between small batches."""
    for layer in get_weighted_layers(model).values():
        if isinstance(layer, ConvNorm):
            is_encoder = layer.learning_rate_multiplier is not None
            layer.enable_fine_tuning(
                _ENCODER_LEARNING_RATE_FACTOR if is_encoder else _DECODER_LEARNING_RATE_FACTOR
            )


def train_phase(
    model: SubgridSoftmax,
    images_by_source: Sequence[Sequence[LabeledImage]],
    phase: tuple[float, int, int],
    step_count: int,
) -> None:
    """Call `fit` once, with a new optimizer and its own learning rate schedule."""
    fraction, side, batch_size = phase
    phase_step_count = math.ceil(fraction * step_count)
    draw_sample = functools.partial(draw_crop, images_by_source, side)
    model.compile(optimizer=AnnealedMuon(LEARNING_RATE))
    model.fit(
        create_batches(draw_sample, batch_size, phase_step_count, phase_step_count), shuffle=False, verbose=2
    )


def main() -> None:
    args = create_parser(__doc__, STEP_COUNT).parse_args()
    keras.utils.set_random_seed(0)

    images_by_source = read_training_images(args.data, args.vegann)
    trained_model = SubgridSoftmax(PLANTS, backbone="fast")
    train_phase(trained_model, images_by_source, WARMUP_PHASE, args.steps)
    freeze_statistics(trained_model)
    freeze_slow_layers(trained_model)
    for phase in FINE_TUNING_PHASES:
        train_phase(trained_model, images_by_source, phase, args.steps)

    model = ag.models.Softmax(PLANTS, backbone="fast", weights=None)
    model.inherit(trained_model)
    rows = sample_evenly(sources.list_vegann_rows(args.vegann, "Validation"), _CALIBRATION_IMAGE_COUNT)
    training_images = (image for images in images_by_source for image, _ in images)
    held_out = (sources.read_vegann_pair(args.vegann, row) for row in rows)
    publish_model(model, "plants", NOTICE, training_images, held_out)


if __name__ == "__main__":
    main()
