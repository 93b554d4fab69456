"""Creating the model with which a run starts."""

import inspect
import logging
from typing import Any

import keras
import numpy as np

from agriseg_tf import models
from agriseg_tf.classes import VOID
from agriseg_tf.data import Dataset
from agriseg_tf.errors import UsageError
from agriseg_tf.mapping import MappingLike, join, transfer_roles
from agriseg_tf.models import SegmentationModel
from agriseg_tf.models.deep_ssvm import PresetModel
from agriseg_tf.training.settings import Settings

# The constructor arguments that come from the settings, or from the model to fine-tune.
_MODEL_OPTIONS = "backbone", "image_size", "weights", "transfer", "tiled"

_logger = logging.getLogger(__name__)


def create_model(data: Dataset, settings: Settings, *, verbose: bool = True) -> SegmentationModel:
    """Create a seeded model, with the weights of `settings.init` if that is set. `prepare` is not called.

    Args:
        data: The training data. If its classes declare no role, they take those of `settings.init`.
        settings: The run's options.
        verbose: Whether to log the chosen image size and the unmatched classes.

    Returns:
        The compiled model.

    Raises:
        UsageError: If an option is unknown, does not apply to the family, or conflicts with `settings.init`.
    """
    initial_model = models.load(settings.init) if settings.init else None
    family = settings.model or (initial_model.family if initial_model else "deep-ssvm")
    if family not in models.FAMILIES:
        raise UsageError(f"`model` is '{family}', but must be one of: {', '.join(models.FAMILIES)}.")
    model_class: Any = models.FAMILIES[family]
    parameters = inspect.signature(model_class).parameters
    options = {
        name: value for name, value in settings.get_explicit_values().items() if name in _MODEL_OPTIONS
    }
    for name in options.keys() - parameters.keys():
        raise UsageError(f"The {family} model has no `{name}`. Omit that option.")
    if data.bands:
        if "bands" not in parameters:
            raise UsageError(
                f"The {family} model takes only 8-bit RGB, but the dataset has the bands {data.bands}. "
                "Use the deep-ssvm or softmax model."
            )
        options["bands"] = data.bands
    classes = data.classes
    if initial_model:
        inherited_options = _get_inherited_options(initial_model, family, settings)
        options = {name: value for name, value in inherited_options.items() if name in parameters} | options
        classes = transfer_roles(initial_model.classes, classes, settings.mapping)
    elif settings.weights == "none":
        options["weights"] = None
    if issubclass(model_class, PresetModel) and not options.get("image_size"):
        options["image_size"] = size = model_class.size_for(data, options.get("backbone", "accurate"))
        if size and verbose:
            _logger.info("The masks contain fine detail, so `image_size` is %dx%d.", *size)

    keras.utils.set_random_seed(settings.seed or 0)
    model = model_class(classes, class_frequencies=data.class_frequencies(), **options)
    if initial_model:
        model.inherit(initial_model, _map_inherited_classes(initial_model, data, settings.mapping, verbose))
    if settings.learning_rate:
        model.optimizer.learning_rate = settings.learning_rate
    return model


def _get_inherited_options(
    initial_model: SegmentationModel, family: str, settings: Settings
) -> dict[str, Any]:
    # No pretrained weights are loaded, so any layer that the initial model lacks would stay random.
    if family != initial_model.family and {family, initial_model.family} != {"deep-ssvm", "softmax"}:
        raise UsageError(
            f"{settings.init} is of the {initial_model.family} family, so it cannot initialize a {family}."
        )
    if settings.weights:
        raise UsageError("`init` supplies all weights. Omit `weights`.")
    options = {name: value for name, value in initial_model.get_config().items() if name in _MODEL_OPTIONS}
    for name in ("backbone", "transfer"):
        if name in options and getattr(settings, name) not in (None, options[name]):
            raise UsageError(f"{settings.init} has `{name}` {options[name]}, so this run must have the same.")
    return options


def _map_inherited_classes(
    initial_model: SegmentationModel, data: Dataset, mapping: MappingLike | None, verbose: bool = True
) -> dict[str, str]:
    """Map each class of the dataset to the most frequent class of `initial_model` that matches it."""
    class_mapping = join(initial_model.classes.names, data.classes.names, mapping)
    unmatched_classes = {
        "The `init` model lacks these classes, so they start from scratch (`mapping` matches other names)": (
            class_mapping.unmatched_targets
        ),
        "The dataset lacks these classes of the `init` model, so they are dropped": class_mapping.unmatched_sources,
        "The mapping names classes that the `init` model lacks": class_mapping.unused_entries,
    }
    for message, names in unmatched_classes.items():
        if names and verbose:
            _logger.info("%s: %s.", message, ", ".join(names))
    return {
        class_mapping.target[class_mapping.lookup_table[index]]: class_mapping.source[index]
        for index in np.argsort(initial_model.class_frequencies, kind="stable")
        if class_mapping.lookup_table[index] != VOID
    }
