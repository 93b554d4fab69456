"""The steps that the training scripts share: arguments, the two calls of `fit`, calibration and saving."""

import argparse
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from sampling import SampleFunction, create_batches, estimate_class_frequencies

import agriseg_tf as ag
from agriseg_tf.classes import ClassSet
from agriseg_tf.data.dataset import hash_array
from agriseg_tf.inference.temperature_scaling import fit_temperature
from agriseg_tf.models.loading import save_bundled_model
from agriseg_tf.models.optimizers import AnnealedAdam, AnnealedMuon
from agriseg_tf.models.weight_transfer import get_weighted_layers

#: The notice of a model that finds people. `{}` is its name.
SAFETY_NOTICE = (
    "{} can miss people, animals and standing crop, especially small or distant ones, and is not certified for "
    "safety. It was trained on COCO and COCO-Stuff, Yamaha-CMU Off-Road (Maturana et al.) and VegAnn (Madec et al.), "
    "all CC BY, on GrowingSoy (Steinmetz et al.; MIT), and on the photos in agriseg_tf/bundled/fields_credits.csv."
)

_PAIRWISE_LAYERS = "tables", "weights"
_PAIRWISE_STEP_COUNT, _PAIRWISE_BATCH_SIZE, _PAIRWISE_LEARNING_RATE = 80, 4, 2e-3


def create_parser(description: str | None, step_count: int) -> argparse.ArgumentParser:
    """Return a parser with the arguments that every training script takes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the directory that contains outdoor, ycor, soy and fields")
    parser.add_argument("vegann", type=Path, help="the directory that contains VegAnn_dataset.csv")
    parser.add_argument("--steps", type=int, default=step_count, help="training steps (default: %(default)s)")
    return parser


def freeze_slow_layers(model: ag.models.SegmentationModel) -> None:
    """Freeze a MobileNet's first layers and its depthwise convolutions, whose gradients are the slowest on a CPU."""
    for name, layer in get_weighted_layers(model).items():
        if name.startswith(("stem", "blocks.0.0")) or ".dw_" in name:
            layer.trainable = False


def fine_tune_model(
    initial_model: ag.models.SegmentationModel,
    classes: ClassSet,
    draw_sample: SampleFunction,
    *,
    step_count: int,
    batch_size: int,
    learning_rate: float,
    **model_options: Any,
) -> ag.models.DeepSSVM:
    """Return a deep SSVM for `classes`, initialized from `initial_model` and trained on `draw_sample`.

    The unary terms are trained first and alone, which saves a graph cut in each step. The structured hinge then fits
    the pairwise terms with everything else frozen.
    """
    class_frequencies = estimate_class_frequencies(draw_sample)
    unary_model = ag.models.Softmax(classes, class_frequencies, weights=None, **model_options)
    unary_model.inherit(initial_model)
    freeze_slow_layers(unary_model)
    unary_model.compile(optimizer=AnnealedMuon(learning_rate))
    unary_model.fit(create_batches(draw_sample, batch_size, step_count), shuffle=False, verbose=2)

    model = ag.models.DeepSSVM(classes, class_frequencies, weights=None, **model_options)
    model.inherit(initial_model)
    model.inherit(unary_model)
    for name, layer in get_weighted_layers(model).items():
        layer.trainable = name in _PAIRWISE_LAYERS
    model.compile(optimizer=AnnealedAdam(_PAIRWISE_LEARNING_RATE))
    model.fit(
        create_batches(draw_sample, _PAIRWISE_BATCH_SIZE, _PAIRWISE_STEP_COUNT), shuffle=False, verbose=2
    )
    model.trained_on = initial_model.trained_on
    return model


def add_logit_offsets(model: ag.models.SegmentationModel, offsets: Mapping[str, float]) -> None:
    """Add `offsets` to the logits of the named classes in the last layer, so that a user's bias adds to them."""
    # The layer computes costs, which are negated logits.
    values = np.array([offsets.get(name, 0.0) for name in model.classes.names], np.float32)
    get_weighted_layers(model)["fine_scores"].bias.assign_sub(values)


def publish_model(
    model: ag.models.SegmentationModel,
    name: str,
    notice: str,
    training_images: Iterable[np.ndarray],
    calibration_pairs: Iterable[tuple[np.ndarray, np.ndarray]],
) -> None:
    """Fit the temperature on held-out (image, mask) pairs, and save `model` as the bundled model `name`."""
    model.temperature = fit_temperature(
        (model.scores(image[None])[0], mask) for image, mask in calibration_pairs
    )
    model.trained_on = frozenset(map(hash_array, training_images)) | (model.trained_on or frozenset())
    model.notice = notice
    print(f"Saved {save_bundled_model(model, name)} with a temperature of {model.temperature:.2f}.")
