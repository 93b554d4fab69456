"""The graph that every export format holds, from a camera's frames to labels and scores."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import keras
import tensorflow as tf

from agriseg_tf.backbones import DinoV2
from agriseg_tf.camera import Camera
from agriseg_tf.errors import UsageError
from agriseg_tf.inference.fusion import LONG_SCHEDULE, SHORT_SCHEDULE, FusionMove, solve_with_fusion_moves
from agriseg_tf.inference.graph import InferenceGraph, Tensors
from agriseg_tf.inference.postprocessing import Postprocessor
from agriseg_tf.inference.undistortion import undistort_images
from agriseg_tf.models import SegmentationModel
from agriseg_tf.models.presets.config import BAND_ENTRIES
from agriseg_tf.resizing import get_spatial_size

type GraphFunction = tf.types.experimental.PolymorphicFunction
type NetworkFunction = Callable[[Tensors], Tensors]

#: The optional entry of a sample that holds its images at the working size, for `ServingGraph.encoder`.
ENCODER_PIXELS = "encoder_pixels"

# A float32 network with more weights than this takes far longer than the long schedule of fusion moves.
_LARGE_NETWORK_WEIGHTS = 15_000_000
# Beside an int8 network, locating boundaries to the pixel would take a tenth of the time. See `Postprocessor`.
_INT8_BLOCK_SIZE = 2


class ServingGraph(InferenceGraph):
    """A model's `InferenceGraph` for export: with lens correction, and with a solver in built-in ops.

    Args:
        model: The model to export.
        camera: Undistorts the frames first, if given.
        with_ops: Whether the graph may use the package's compiled ops.
        precision: That of the network in an ONNX export: "float32" or "int8".

    Attributes:
        encoder: The model's DINOv2, if its preprocessing is resizing and that encoder.
        only_resizes: Whether the model's preprocessing is resizing alone, apart from normalizing any bands.
        moves: The schedule of the portable solver, or None if the model's solver is used.
        module: Tracks the weights that the graph reads, for `tf.saved_model.save`.
    """

    def __init__(
        self, model: SegmentationModel, camera: Camera | None, with_ops: bool, precision: str = "float32"
    ) -> None:
        super().__init__(model)
        self.camera, self.with_ops, self.precision = camera, with_ops, precision
        stages = {
            stage.outputs: stage for stage in model.data_loader.stages if stage.outputs[0] not in BAND_ENTRIES
        }
        feature_layers = stages[("features",)].layers if set(stages) == {("pixels",), ("features",)} else ()
        self.encoder = next((layer for layer in feature_layers if isinstance(layer, DinoV2)), None)
        self.only_resizes = set(stages) == {("pixels",)}
        energies = model.get_energies(model.output)
        self.moves: tuple[FusionMove, ...] | None = None
        if not with_ops and energies.is_grid and energies.has_shared_tables:
            is_slow = precision == "float32" and model.count_params() > _LARGE_NETWORK_WEIGHTS
            self.moves = LONG_SCHEDULE if is_slow else SHORT_SCHEDULE
        # Copies, since the model's variables may be mirrored or have names that a SavedModel rejects.
        self.module = tf.Module()
        self.module.weights = [tf.Variable(weight.numpy(), trainable=False) for weight in model.weights]

    def get_frame_spec(self, shape: tuple[int | None, ...] = (None, None, None)) -> tf.TensorSpec:
        """Return the export's input for a batch of `shape` (B, H, W): uint8 RGB, or the raw bands as float32."""
        bands = self.model.bands
        return tf.TensorSpec(
            (*shape, len(bands) if bands else 3), tf.float32 if bands else tf.uint8, "images"
        )

    def preprocess_frames(self, frames: tf.Tensor) -> Tensors:
        """Convert frames of `get_frame_spec` to the sample that `run_network` takes."""
        # The cast comes first: TensorRT accepts uint8 only as an input that feeds a cast.
        images = tf.cast(frames, tf.float32)
        if self.camera:
            images = undistort_images(images, self.camera, to_integers=not self.model.bands)
        return {"images": images}

    def run_network(self, sample: Mapping[str, Any]) -> Tensors:
        with self.use_module_weights():
            return super().run_network(sample)

    def solve_labels(self, outputs: Tensors) -> tf.Tensor:
        if self.moves:
            energies = self.model.get_energies(outputs)
            return solve_with_fusion_moves(energies.unary, energies.tables, energies.weights, self.moves)
        with self.use_module_weights():
            return super().solve_labels(outputs)

    def predict_frame(self, run_network: NetworkFunction, images: tf.Tensor) -> Tensors:
        """Compute the outputs of an ONNX or LiteRT file. Those files compute all of them, so scores stay on the grid.

        Args:
            run_network: `self.run_network`, or a replacement.
            images: A batch of one frame.
        """
        outputs = run_network(self.preprocess_frames(images))
        return self.build_prediction(
            outputs, get_spatial_size(images), ("labels", "grid_scores", "grid_confidence")
        )

    def check_ops(self, function: GraphFunction) -> None:
        """Raise `UsageError` if `function` has an op that the serving process would lack."""
        op_types = set(_iterate_op_types(function.get_concrete_function().graph.as_graph_def()))
        class_name = type(self.model).__name__
        if any("PyFunc" in op_type for op_type in op_types):
            raise UsageError(
                f"This {class_name} calls Python, which an export cannot. Use TensorFlow ops only."
            )
        custom_ops = sorted(op_type for op_type in op_types if op_type.startswith("Agriseg"))
        if custom_ops and not self.with_ops:
            raise UsageError(
                f"This {class_name} requires a compiled op ({', '.join(custom_ops)}): the portable solver handles "
                "only a grid whose edges mix shared tables. Export it as a SavedModel with `solver='op'`."
            )

    def use_module_weights(self) -> keras.StatelessScope:
        """Return a scope in which the model's layers read the weights of `module`."""
        return keras.StatelessScope(list(zip(self.model.weights, self.module.weights, strict=True)))

    def _create_postprocessor(self, outputs: Tensors, nodes: tf.Tensor) -> Postprocessor:
        postprocessor = super()._create_postprocessor(outputs, nodes)
        return (
            replace(postprocessor, block_size=_INT8_BLOCK_SIZE) if self.precision == "int8" else postprocessor
        )


def _iterate_op_types(graph: tf.compat.v1.GraphDef) -> Iterator[str]:
    for nodes in (graph.node, *(function.node_def for function in graph.library.function)):
        yield from (node.op for node in nodes)
