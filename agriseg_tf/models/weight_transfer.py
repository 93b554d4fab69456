"""Initialize a model's weights from a pretrained encoder or from another model."""

from collections.abc import Iterator, Mapping

import keras

from agriseg_tf.backbones import DinoV2, ImageNetClassifier, MobileNet, MobileNetV3
from agriseg_tf.errors import UsageError
from agriseg_tf.io.paths import PathLike

PretrainedEncoder = DinoV2 | ImageNetClassifier | MobileNet | MobileNetV3


def find_encoders(model: keras.Model) -> Iterator[PretrainedEncoder]:
    """Yield the pretrained encoders of `model`, including those in nested models."""
    for layer in model.layers:
        if isinstance(layer, PretrainedEncoder):
            yield layer
        elif isinstance(layer, keras.Model):
            yield from find_encoders(layer)


def load_pretrained_weights(model: keras.Model, weights: PathLike) -> None:
    """Load the weights of every pretrained encoder of `model`.

    Args:
        weights: "pretrained" for each encoder's default, a hub model's name, or a local directory.

    Raises:
        UsageError: If `weights` names a source and the model has no pretrained encoder.
        DataError: If the weights cannot be downloaded or do not match the encoder.
    """
    source, encoders = None if weights == "pretrained" else weights, list(find_encoders(model))
    if source and not encoders:
        raise UsageError(
            f"Without `transfer=True` the paper's models train from scratch, so they cannot load `weights` {source}."
        )
    for encoder in encoders:
        encoder.load(source)


def get_weighted_layers(model: keras.Model) -> dict[str, keras.Layer]:
    """Return every layer of `model` that has weights, by name, including those in nested models."""
    layers: dict[str, keras.Layer] = {}
    for layer in model.layers:
        if isinstance(layer, keras.Model):
            layers |= get_weighted_layers(layer)
        elif layer.weights:
            layers[layer.name] = layer
    return layers


def copy_weights(source: keras.Model, target: keras.Model, class_index_map: Mapping[int, int]) -> None:
    """Copy weights between the layers of two models that have the same name and weight shapes.

    A layer whose weights depend on the class set defines `copy_class_weights`, which is called instead.

    Args:
        class_index_map: Maps class indices of `target` to those of `source`.
    """
    source_layers = get_weighted_layers(source)
    for name, layer in get_weighted_layers(target).items():
        if (source_layer := source_layers.get(name)) is None:
            continue
        if hasattr(layer, "copy_class_weights"):
            layer.copy_class_weights(source_layer, class_index_map)
        elif [weight.shape for weight in layer.weights] == [weight.shape for weight in source_layer.weights]:
            layer.set_weights(source_layer.get_weights())
