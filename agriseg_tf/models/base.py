"""The base class of every model family."""

import inspect
import math
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from agriseg_tf import distributed
from agriseg_tf.camera import Camera
from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.data import Dataset
from agriseg_tf.energies import Energies
from agriseg_tf.errors import UsageError
from agriseg_tf.inference.graph import InferenceGraph
from agriseg_tf.inference.input_validation import (
    to_sample,
    translate_tf_errors,
    validate_masks,
    validate_sample,
)
from agriseg_tf.inference.postprocessing import Postprocessor
from agriseg_tf.inference.predictor import Predictor
from agriseg_tf.io.paths import PathLike
from agriseg_tf.layers import ConvNorm
from agriseg_tf.metrics import Confusion, Report
from agriseg_tf.models.fit_defaults import add_default_callbacks, scale_updates
from agriseg_tf.models.optimizers import AnnealedAdam
from agriseg_tf.models.serialization import FORMAT_VERSION, parse_config
from agriseg_tf.models.weight_transfer import (
    copy_weights,
    find_encoders,
    get_weighted_layers,
    load_pretrained_weights,
)
from agriseg_tf.pipeline.data_loader import DataLoader
from agriseg_tf.pipeline.preprocessing import LazyBatch
from agriseg_tf.pipeline.provenance import get_provenance
from agriseg_tf.pipeline.transforms import TEACHER, get_reference_image
from agriseg_tf.resizing import get_spatial_size
from agriseg_tf.runtime.bands import BandSet

if TYPE_CHECKING:
    from agriseg_tf.export import ExportResult

MAX_BIAS = 1e4
#: A sample's optional entry for partial labels: booleans (h, w, L) that mark each pixel's possible classes.
ALLOWED_CLASSES = "allowed_classes"
#: The entries of a sample that are training targets. `compute_loss` adds them to the outputs that the loss gets.
TARGET_ENTRIES = TEACHER, ALLOWED_CLASSES

Outputs = dict[str, tf.Tensor]
NetworkFunction = Callable[[Mapping[str, Any], bool | None], Outputs]


class SegmentationModel(keras.Model):
    """A functional model from RGB images (B, H, W, 3), 0 to 255 and of any size, to a dict of energy terms.

    A family supplies a data loader, a network and `compute_frame_losses`. `fit`, `evaluate` and `save` then work
    as for any Keras model, and `predict` returns int32 labels at the input's size.

    Args:
        data_loader: Defines the classes, the preprocessing stages and the training samples.
        network: Maps a sample and a `training` flag to the outputs. These include "unary", the cost of each class
            at each node, which must pass through a `layers.ClassBias` named "class_bias".
        class_frequencies: Each class's pixel count or fraction in the training set. None weights classes equally.
        learning_rate: The optimizer's peak rate.
        weights: The source of the pretrained encoders' weights, or None to load none.
        optimizer: The class of the default optimizer.

    Attributes:
        classes: The `ClassSet` that labels index.
        class_frequencies: Each class's fraction of the training pixels.
        bands: None for an RGB model. Otherwise it takes the raw values (B, H, W, C) of these bands.
        predictor: Call it with images for their labels and confidence.
        temperature: Calibrates that confidence. `agriseg train` fits it on the validation set.
        camera: The lens correction that was applied to the training frames, if any.
        frame_size: The most common (height, width) of the training frames, or None if it is unknown.
        ground_resolution: Their metres per pixel, if they were imported from a GeoTIFF.
        trained_on: The `Frame.image_key` of every training frame, or None if they are unknown.
        notice: A message to show to every user of this model, if any.
        never_predicted: The names of the classes that the model assigned to no validation pixel.
        export_samples: The data on which `export` verifies its result by default. It is not saved.
        needs_plain_moves: See `Energies`.
        fit_inputs: The arguments of the running call of `fit`, for callbacks.
    """

    #: The family's name on the command line.
    family: ClassVar[str]
    #: See `inference.postprocessing.Postprocessor`.
    upsampling_block_size = 1
    #: The working (height, width), or None if each image keeps its aspect ratio at the family's default area.
    image_size: tuple[int, int] | None = None

    def __init__(
        self,
        data_loader: DataLoader,
        network: NetworkFunction,
        class_frequencies: ArrayLike | None,
        *,
        learning_rate: float,
        weights: PathLike | None,
        optimizer: type[AnnealedAdam] = AnnealedAdam,
        name: str | None = None,
    ) -> None:
        channel_count = len(data_loader.bands) if data_loader.bands else 3
        images, class_count = (
            keras.Input((None, None, channel_count), name="images"),
            len(data_loader.classes),
        )
        outputs = network(LazyBatch(data_loader.stages, {"images": images}), None)
        super().__init__(inputs=images, outputs=outputs, name=name)
        self.data_loader, self._run_network = data_loader, network
        self.classes, self.bands = data_loader.classes, data_loader.bands
        self.class_frequencies = _normalize_frequencies(class_frequencies, class_count)
        self.predictor, self.temperature = Predictor(self), 1.0
        self.camera: Camera | None = None
        self.trained_on: frozenset[str] | None = frozenset()
        self.frame_size: tuple[int, int] | None = None
        self.ground_resolution: float | None = None
        self.notice: str | None = None
        self.never_predicted: tuple[str, ...] = ()
        self.export_samples: Dataset | PathLike | None = None
        self.needs_plain_moves = False
        self.fit_inputs: SimpleNamespace | None = None
        self.confusion = Confusion(class_count)
        # `call` also accepts samples, which Keras's input check would reject.
        self.input_spec = None
        # XLA has no kernel for the solver, and on a CPU it is slower than oneDNN.
        self.supports_jit = False
        self.compile(optimizer=optimizer(learning_rate))
        if weights is not None:
            load_pretrained_weights(self, weights)

    # Methods that a family implements or overrides.

    def compute_frame_losses(self, masks: tf.Tensor, outputs: Outputs) -> tf.Tensor:
        """Compute the family's loss.

        Args:
            masks: int32 (B, H, W) class indices at any size, with 255 as void.
            outputs: The model's outputs, and any `TARGET_ENTRIES` of the sample.

        Returns:
            The loss of each frame, (B,).
        """
        raise NotImplementedError

    def get_default_epoch_count(self, data: Dataset, steps_per_epoch: int) -> int:
        """Return the number of epochs that `agriseg train` schedules for `data`."""
        raise NotImplementedError

    def run_network(self, sample: Mapping[str, Any], training: bool | None) -> Outputs:
        """Return the outputs for a sample that computes missing entries on access."""
        return self._run_network(sample, training)

    def solve_labels(self, outputs: Outputs) -> tf.Tensor:
        """Return the int32 label of each node for the model's `outputs`."""
        return self.get_energies(outputs).minimize()

    def project_to_grid(self, outputs: Outputs, nodes: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the unaries (B, h, w, L) and the node labels `nodes` (B, h, w) on one grid that spans the image."""
        return outputs["unary"], nodes

    def prepare(self, data: Dataset) -> None:
        """Train the stages that precede the network on `data`. Most families have none."""

    @property
    def is_prepared(self) -> bool:
        """False if the family requires `prepare` and it has not run."""
        return True

    def get_resized_config(self, image_size: tuple[int, int]) -> dict[str, Any]:
        """Return the configuration of this model at another working size.

        Raises:
            UsageError: If the shapes of the weights depend on the working size.
        """
        return self.get_config() | {"image_size": image_size}

    # Data, predictions and derived models.

    def batches(
        self, data: Dataset, split: str = "train", *, batch_size: int | None = None, seed: int = 0
    ) -> tf.data.Dataset:
        """Create the input pipeline for `fit` or `evaluate`.

        Args:
            data: A dataset with the model's classes.
            split: "train" gives shuffled, augmented samples. Any other split gives its frames in order, unchanged.
            batch_size: By default the family's.
            seed: Seeds the shuffling and augmentation.

        Returns:
            Batches of (sample, masks).

        Raises:
            DataError: If the classes or bands of `data` differ from the model's, or the split is empty.
        """
        if split != "train":
            return self.create_frame_batches(data, split, batch_size)
        from agriseg_tf.teaching import filled_in

        self.export_samples = data
        # The step count differs between epochs, and is the same in a run that was interrupted and resumed.
        return self.data_loader.build_training_batches(
            filled_in(data), batch_size, lambda: (seed, self._get_step_count())
        )

    def create_frame_batches(
        self, data: Dataset, split: str, batch_size: int | None = None
    ) -> tf.data.Dataset:
        """Return batches that hold each frame of any split once, in order, with its mask at its original size."""
        return self.data_loader.build_frame_batches(data, split, batch_size)

    def call(self, inputs: Any, training: bool | None = None) -> Outputs:
        return self.run_network(LazyBatch(self.data_loader.stages, to_sample(inputs, self.bands)), training)

    def get_energies(self, outputs: Outputs) -> Energies:
        """Return the energy terms among the model's `outputs`."""
        return Energies.from_outputs(outputs, self.needs_plain_moves)

    def create_postprocessor(self, outputs: Outputs, nodes: tf.Tensor | None = None) -> Postprocessor:
        """Return the postprocessor for the node labels `nodes`, which default to `solve_labels(outputs)`."""
        nodes = self.solve_labels(outputs) if nodes is None else nodes
        return Postprocessor(
            *self.project_to_grid(outputs, nodes), self.upsampling_block_size, self.temperature
        )

    def scores(self, images: ArrayLike | Mapping[str, np.ndarray]) -> np.ndarray:
        """Compute class scores on the model's grid.

        Args:
            images: RGB (B, H, W, 3) from 0 to 255, or the inputs of a batch from `batches`.

        Returns:
            (B, h, w, L) scores that sum to 1 and are highest at each node's predicted label.
        """
        return self.predictor.predict_with_grid_scores(images)[1]

    def set_class_bias(self, bias: Mapping[str, float]) -> None:
        """Add constants to class logits during prediction. A positive bias trades precision for recall.

        Args:
            bias: The constant for each class name. Other classes are reset to 0.

        Raises:
            UsageError: If a name is not a class of the model, or a value is not within ±`MAX_BIAS`.
        """
        for name, value in bias.items():
            if name not in self.classes.names or not abs(value) <= MAX_BIAS:
                raise UsageError(
                    f"The bias {name}={value} must give a finite number, within ±{MAX_BIAS:.0f}, to one of: "
                    f"{', '.join(self.classes.names)}."
                )
        values = np.array([bias.get(name, 0.0) for name in self.classes.names], np.float32)
        get_weighted_layers(self)["class_bias"].bias.assign(values)

    def with_image_size(self, image_size: tuple[int, int] | None) -> SegmentationModel:
        """Return a model with the same weights that runs at another working size.

        A smaller size is faster, and a larger one finds smaller objects. Labels keep the input's size.

        Args:
            image_size: The (height, width), which is rounded as in the constructor. None keeps the current size.

        Returns:
            This model if the size is unchanged. Otherwise a copy with the same class bias and attributes, and a
            new optimizer.

        Raises:
            UsageError: If `image_size` is invalid, or the shapes of the weights depend on the working size.
        """
        if image_size is None or tuple(image_size) == self.image_size:
            return self
        resized = self.from_config(self.get_resized_config(image_size))
        resized.set_weights(self.get_weights())
        resized.export_samples = self.export_samples
        return resized

    def report(self, data: Dataset, split: str = "test", **options: Any) -> Report:
        """Return every metric on a split, at the masks' size. `evaluation.evaluate` documents the `options`."""
        from agriseg_tf.evaluation import evaluate

        return evaluate(self, data, split, **options)

    def export(
        self, filepath: PathLike, format: str = "savedmodel", verbose: bool | None = None, **options: Any
    ) -> "ExportResult":  # noqa: UP037 (`inspect.signature` would evaluate the name)
        """Write the model for serving. `export.export` documents the formats, the `options` and the errors.

        Args:
            filepath: The output directory.
            verbose: Whether to print the result. None prints it.

        Returns:
            The paths written, and the export's agreement with this model.
        """
        from agriseg_tf.export import export

        result = export(self, filepath, format, **options)
        if verbose is None or verbose:
            print(result)
        return result

    def inherit(self, other: SegmentationModel, names: Mapping[str, str] | None = None) -> None:
        """Copy another model's weights for fine-tuning. Class-specific weights are matched by class name.

        Args:
            other: The source model. Layers that it lacks, or has in another shape, keep their weights.
            names: Maps class names of this model to those of `other`, where they differ.
        """
        source_names = [(names or {}).get(name, name) for name in self.classes.names]
        class_index_map = {
            index: other.classes.names.index(name)
            for index, name in enumerate(source_names)
            if name in other.classes.names
        }
        copy_weights(other, self, class_index_map)
        self.trained_on = other.trained_on

    # Keras's training and evaluation interface.

    @translate_tf_errors
    def fit(self, *args: Any, corrected: bool = False, **kwargs: Any) -> keras.callbacks.History:
        """Run `keras.Model.fit`, and record the training frames in `trained_on` and their `camera`.

        Args:
            corrected: Declares that plain arrays were undistorted with `self.camera`.

        Returns:
            Keras's history.

        Raises:
            UsageError: If `prepare` must run first, `class_weight` is passed, the images or masks are invalid, or
                the model has a camera and the lens correction of the arrays is unknown.
        """
        arguments = inspect.signature(keras.Model.fit).bind(self, *args, **kwargs).arguments
        if not self.is_prepared:
            raise UsageError(
                f"{type(self).__name__} has stages that are not trained yet. Call `model.prepare(data)` before `fit`."
            )
        if arguments.get("class_weight") is not None:
            raise UsageError(
                "`class_weight` is not supported, because the loss derives its weights from `class_frequencies`."
            )
        self._record_provenance(arguments.get("x"), corrected)
        self.never_predicted = ()
        if self.needs_plain_moves:
            # Training fits the tables to the full solver, so the traced functions are out of date.
            self.needs_plain_moves, self.predictor = False, Predictor(self)
            self.make_test_function(force=True)
            self.make_predict_function(force=True)
        self.fit_inputs = SimpleNamespace(
            train=(arguments.get("x"), arguments.get("y")), validation=arguments.get("validation_data")
        )
        arguments["callbacks"] = add_default_callbacks(arguments.get("callbacks"))
        try:
            return keras.Model.fit(**arguments)
        finally:
            self.fit_inputs = None

    def _record_provenance(self, inputs: Any, corrected: bool) -> None:
        provenance = get_provenance(inputs, np.float32 if self.bands else np.uint8)
        if provenance.is_declared:
            self.camera = provenance.camera
            self.frame_size, self.ground_resolution = provenance.frame_size, provenance.ground_resolution
        elif self.camera and not corrected:
            raise UsageError(
                "This model takes undistorted frames, and plain arrays do not record their lens correction. "
                "If they are undistorted, pass `corrected=True`. If they are raw, set `model.camera = None` first."
            )
        self.trained_on = provenance.image_keys | (self.trained_on or frozenset())

    evaluate = translate_tf_errors(keras.Model.evaluate)
    predict = translate_tf_errors(keras.Model.predict)
    predict_on_batch = translate_tf_errors(keras.Model.predict_on_batch)

    def train_step(self, data: Any) -> dict[str, tf.Tensor]:
        layers = [layer for layer in get_weighted_layers(self).values() if isinstance(layer, ConvNorm)]
        with scale_updates([pair for layer in layers for pair in layer.get_update_multipliers()]):
            return super().train_step(_validate_batch(data, self.bands))

    def test_step(self, data: Any) -> dict[str, tf.Tensor]:
        return super().test_step(_validate_batch(data, self.bands))

    def predict_step(self, data: Any) -> tf.Tensor:
        inputs = keras.utils.unpack_x_y_sample_weight(data)[0]
        return InferenceGraph(self).predict_sample(inputs, ("labels",))["labels"]

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> tf.Tensor:
        if self.loss is not None:
            raise UsageError(
                f"{type(self).__name__} defines its loss, so compile it without `loss`. "
                "To change the loss, override `compute_frame_losses` in a subclass."
            )
        masks = validate_masks(y, len(self.classes))
        if isinstance(x, Mapping):
            y_pred = {**y_pred, **{name: x[name] for name in TARGET_ENTRIES if name in x}}
        if sample_weight is None:
            frame_losses = self.compute_frame_losses(masks, y_pred)
        elif sample_weight.shape.rank != 1:
            raise UsageError(
                f"`sample_weight` has shape {sample_weight.shape}, but must have one weight per frame. "
                "To ignore pixels, set them to 255 in the mask."
            )
        else:
            # A loss may pool statistics over the batch, so a frame of weight 0 must also be void.
            masks = tf.where(sample_weight[:, None, None] == 0, VOID, masks)
            frame_losses = self.compute_frame_losses(masks, y_pred) * tf.cast(sample_weight, tf.float32)
        # The replicas' gradients are summed.
        replica_count = tf.distribute.get_strategy().num_replicas_in_sync
        return (distributed.compute_global_batch_mean(frame_losses) + sum(self.losses)) / replica_count

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> dict[str, tf.Tensor]:
        masks = validate_masks(y, len(self.classes))
        labels = self.create_postprocessor(y_pred).compute_labels(get_spatial_size(masks))
        self.confusion.update_state(masks, labels)
        # Metrics passed to `compile` get the non-void pixels only, as two columns of class indices.
        is_labeled = masks != VOID
        logs = super().compute_metrics(x, masks[is_labeled][:, None], labels[is_labeled][:, None])
        # Keras averages the workers' logs over their first axis, which a scalar lacks.
        if distributed.is_multi_worker(self.distribute_strategy):
            return {name: tf.expand_dims(value, 0) for name, value in logs.items()}
        return logs

    def _maybe_symbolic_build(self, *args: Any, **kwargs: Any) -> None:
        # The only use of Keras's private parts, since no public hook replaces this method. Under a strategy, Keras's
        # version averages the replicas' parts of the first batch, which fails if their sizes differ.
        if self._distribute_strategy is None:
            return
        # Distributed variables must exist before the step function is traced.
        with self.distribute_strategy.scope():
            if self.optimizer is not None and not self.optimizer.built:
                self.optimizer.build(self.trainable_variables)
            if self._compile_metrics is not None and not self._compile_metrics.built:
                column = tf.zeros((1, 1), tf.int32)
                self._compile_metrics.build(column, column)

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Outputs:
        sample = to_sample(inputs, self.bands)
        if not distributed.is_replicated():
            return super().__call__(inputs, *args, **kwargs)
        # A partial batch can leave a replica with no frames, for which oneDNN's convolutions return a wrong shape.
        frame_count = tf.shape(get_reference_image(sample))[0]
        padding = [[0, tf.maximum(1 - frame_count, 0)]]
        padded = tf.nest.map_structure(lambda x: tf.pad(x, padding + [[0, 0]] * (x.shape.rank - 1)), sample)
        outputs = super().__call__(padded, *args, **kwargs)
        unbatched = {"tables"} if self.get_energies(outputs).has_shared_tables else set()
        return {name: x if name in unbatched else x[:frame_count] for name, x in outputs.items()}

    def _get_step_count(self) -> int:
        return int(self.optimizer.iterations.numpy()) if self.compiled else 0

    # Serialization.

    def get_config(self) -> dict[str, Any]:
        # A file holds every weight, so it opens offline. Only a bundled model may exclude its encoder's.
        has_all_weights = all(getattr(encoder, "is_serialized", True) for encoder in find_encoders(self))
        return {
            "version": FORMAT_VERSION,
            "name": self.name,
            "classes": self.classes.get_config(),
            "class_frequencies": self.class_frequencies.tolist(),
            "camera": self.camera and self.camera.get_config(),
            "trained_on": None if self.trained_on is None else " ".join(sorted(self.trained_on)),
            "temperature": float(self.temperature),
            "needs_plain_moves": self.needs_plain_moves,
            "frame_size": self.frame_size and list(self.frame_size),
            "ground_resolution": self.ground_resolution,
            "notice": self.notice,
            "never_predicted": list(self.never_predicted),
            "weights": None if has_all_weights else "pretrained",
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> SegmentationModel:
        arguments, metadata = parse_config(config, cls.family)
        model = cls(**arguments)
        model.camera = Camera.from_config(metadata.camera) if metadata.camera else None
        model.trained_on = None if metadata.trained_on is None else frozenset(metadata.trained_on.split())
        model.temperature, model.needs_plain_moves = metadata.temperature, metadata.needs_plain_moves
        model.notice, model.never_predicted = metadata.notice, metadata.never_predicted
        model.frame_size, model.ground_resolution = metadata.frame_size, metadata.ground_resolution
        if arguments["weights"]:
            for encoder in find_encoders(model):
                encoder.exclude_from_serialization()
        return model


def get_class_count(classes: ClassSet) -> int:
    """Return `len(classes)`, or raise a `UsageError` if `classes` is not a `ClassSet`."""
    if not isinstance(classes, ClassSet):
        raise UsageError(f"classes is {classes!r}, but must be `data.classes` or `ClassSet.from_names(...)`.")
    return len(classes)


def _normalize_frequencies(frequencies: ArrayLike | None, class_count: int) -> np.ndarray:
    values = np.ones(class_count) if frequencies is None else np.asarray(frequencies, float)
    if values.shape != (class_count,) or not (np.all(values >= 0) and 0 < values.sum() < math.inf):
        raise UsageError(
            f"`class_frequencies` is {values.tolist()}, but must be {class_count} non-negative numbers that are "
            "not all zero. `data.class_frequencies()` returns them."
        )
    return values / values.sum()


def _validate_batch(batch: Any, bands: BandSet | None) -> tuple:
    inputs, *targets = keras.utils.unpack_x_y_sample_weight(batch)
    return validate_sample(inputs, bands), *targets
