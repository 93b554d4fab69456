"""Train the bundled model `farm`, starting from an earlier release of it. See agriseg_tf/bundled/README.md."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import keras
import numpy as np
import sources
from class_sets import FARM, convert_to_mask, encode_names
from encoding import MIN_GRID_SIDE, NODES_PER_PATCH, PIXELS_PER_PATCH, PseudoLabeler, get_patch_count
from sampling import CropSampler, SampleFunction, create_targets, jitter_colors
from sources import AnnotatedImage, resize_nearest
from tqdm import tqdm
from training import SAFETY_NOTICE, add_logit_offsets, create_parser, fine_tune_model, publish_model

import agriseg_tf as ag

STEP_COUNT, BATCH_SIZE, LEARNING_RATE = 1400, 10, 1e-3
SOURCE_PROBABILITIES = {"outdoor": 0.48, "fields": 0.4, "ycor": 0.06, "vegann": 0.05, "soy": 0.01}
#: Chosen on the `val` splits of `outdoor` and `fields`.
LOGIT_OFFSETS = {"person": 2.6, "animal": 1.0, "crop": 2.0, "stubble": 0.6}
#: One in this many YCOR frames is encoded.
YCOR_FRAME_STEP = 8

# A second view at this many patches trains the model for distant objects and for a working size of 252x336.
_SMALL_PATCH_COUNTS = {"outdoor": 330, "fields": 432}
# Augmented views of each `fields` image, and of each of the few that contain stubble.
_AUGMENTED_VIEW_COUNT, _STUBBLE_VIEW_COUNT = 2, 8
_AUGMENTED_PATCH_COUNTS = 250, 700
# Composites of stubble and ripe crop. Without them, a combine in the image makes all of its field look harvested.
_COMPOSITE_COUNT, _COMPOSITE_PATCH_COUNTS = 90, (350, 1000)


def read_training_images(data: Path, vegann: Path) -> list[AnnotatedImage]:
    """Read every image that `farm` is trained on."""
    return [
        *sources.read_fields(data),
        *sources.read_outdoor(data),
        *sources.read_ycor(data, YCOR_FRAME_STEP),
        *sources.read_soy(data),
        *sources.read_vegann(vegann),
    ]


def generate_views(
    annotated: AnnotatedImage, rng: np.random.Generator
) -> Iterator[tuple[AnnotatedImage, int]]:
    """Yield the views of an image to encode, each with its number of patches."""
    yield annotated, get_patch_count(annotated)
    if annotated.source in _SMALL_PATCH_COUNTS:
        yield annotated, _SMALL_PATCH_COUNTS[annotated.source]
    if annotated.source != "fields":
        return
    size = np.array(annotated.image.shape[:2])
    bits = resize_nearest(annotated.bits, size)
    has_stubble = np.mean(bits == encode_names(FARM, ["stubble"])) > 0.02
    for _ in range(_STUBBLE_VIEW_COUNT if has_stubble else _AUGMENTED_VIEW_COUNT):
        extent = (size * rng.uniform(0.55, 1, 2)).astype(int)
        # The ground is at the bottom of an image, so the window favours that side.
        top, left = ((size - extent) * rng.random(2) ** (0.4, 1)).astype(int)
        window = np.s_[top : top + extent[0], left : left + extent[1]]
        image = jitter_colors(np.ascontiguousarray(annotated.image[window][:, ::-1]), rng, tint=0.25)
        view = replace(annotated, image=image, bits=np.ascontiguousarray(bits[window][:, ::-1]))
        yield view, int(rng.integers(*_AUGMENTED_PATCH_COUNTS))


def generate_composites(images: Sequence[AnnotatedImage]) -> Iterator[tuple[AnnotatedImage, int]]:
    """Yield cut edges: images in which part of the stubble is replaced by another image's ripe crop, or vice versa."""
    rng, regions = np.random.default_rng(0), {"stubble": [], "crop": []}
    for annotated in images:
        bits = resize_nearest(annotated.bits, annotated.image.shape)
        for name, found in regions.items():
            is_class = bits == encode_names(FARM, [name])
            # Ripe crop and stubble have more red than green, and unlike rapeseed not far less blue.
            if annotated.source == "fields" and is_class.mean() > 0.12:
                red, green, blue = annotated.image[is_class].mean(0)
                if red > green and blue > 0.35 * red:
                    found.append((replace(annotated, bits=bits), is_class))
    for index in range(_COMPOSITE_COUNT):
        names = ("crop", "stubble") if index % 3 == 2 else ("stubble", "crop")
        (base, is_base), (donor, is_donor) = (
            regions[name][rng.integers(len(regions[name]))] for name in names
        )
        height, width = is_base.shape
        # The donor's ground is stretched over the base's ground.
        top, donor_top = (np.argmax(is_class.mean(1) > 0.1) for is_class in (is_base, is_donor))
        pixels, is_replaced = base.image.copy(), np.zeros_like(is_base)
        pixels[top:] = cv2.resize(donor.image[donor_top:], (width, height - top))
        is_replaced[top:] = resize_nearest(is_donor[donor_top:].astype(np.uint8), (height - top, width))
        rows, columns = np.ogrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
        edge = rng.uniform(0.25, 0.75) + rng.normal(0, 0.7) * (rows - 0.7)
        is_replaced &= is_base & (rng.choice([1, -1]) * (columns - edge) > 0)
        # Both sides get nearly the same colour, as in one field, so that only the texture separates them.
        gains = (base.image[is_base].mean(0) / donor.image[is_donor].mean(0)) ** rng.uniform(0.5, 1)
        image = np.where(is_replaced[..., None], cv2.transform(pixels, np.diag(gains)), base.image)
        bits = np.where(is_replaced, np.uint16(encode_names(FARM, names[1:])), base.bits)
        view = replace(base, image=jitter_colors(image, rng, tint=0.15), bits=bits)
        yield view, int(rng.integers(*_COMPOSITE_PATCH_COUNTS))


def create_sample_function(images: Sequence[AnnotatedImage], labeler: PseudoLabeler) -> SampleFunction:
    """Pseudo-label and encode `images`, and return a function that draws random crops of them."""
    images = [
        labeler.narrow_classes(annotated) for annotated in tqdm(images, "Pseudo-labelling", disable=None)
    ]
    sized_views = [
        view for index, x in enumerate(images) for view in generate_views(x, np.random.default_rng(index))
    ]
    views, inputs = [], []
    for view, patch_count in tqdm([*sized_views, *generate_composites(images)], "Encoding", disable=None):
        inputs.append(labeler.encoder.encode_image(view.image, patch_count))
        grid = np.multiply(inputs[-1]["features"].shape[:2], NODES_PER_PATCH)
        views.append(replace(view, bits=resize_nearest(view.bits, grid)))
    return functools.partial(_draw_crop, CropSampler(views, SOURCE_PROBABILITIES, len(FARM)), views, inputs)


def _draw_crop(
    sampler: CropSampler,
    views: Sequence[AnnotatedImage],
    inputs: Sequence[dict[str, np.ndarray]],
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    index, position = sampler.sample_position(rng)
    grid = np.array(inputs[index]["features"].shape[:2])
    corner = position * grid - MIN_GRID_SIDE * rng.uniform(0.2, 0.8, 2)
    top, left = corner.round().clip(0, grid - MIN_GRID_SIDE).astype(int)
    # Mirrored features approximate the features of the mirrored image.
    direction = rng.choice([1, -1])

    def crop(array: np.ndarray, scale: int) -> np.ndarray:
        side = MIN_GRID_SIDE * scale
        return array[top * scale :, left * scale :][:side, :side][:, ::direction]

    pixels = np.ascontiguousarray(crop(inputs[index]["pixels"], PIXELS_PER_PATCH))
    return {
        "pixels": jitter_colors(pixels, rng),
        "features": crop(inputs[index]["features"], 1),
        **create_targets(crop(views[index].bits, NODES_PER_PATCH), len(FARM)),
    }


def main() -> None:
    parser = create_parser(__doc__, STEP_COUNT)
    parser.add_argument("--init", default="farm", help="the initial weights and the teacher (default: farm)")
    args = parser.parse_args()
    keras.utils.set_random_seed(0)

    initial_model = ag.models.load(args.init)
    images = read_training_images(args.data, args.vegann)
    draw_sample = create_sample_function(images, PseudoLabeler(initial_model))
    model = fine_tune_model(
        initial_model,
        FARM,
        draw_sample,
        step_count=args.steps,
        batch_size=BATCH_SIZE,
        learning_rate=LEARNING_RATE,
    )
    add_logit_offsets(model, LOGIT_OFFSETS)
    held_out = [(x.image, convert_to_mask(x.bits)) for x in sources.read_outdoor(args.data, calibration=True)]
    publish_model(model, "farm", SAFETY_NOTICE.format("farm"), (x.image for x in images), held_out)


if __name__ == "__main__":
    main()
