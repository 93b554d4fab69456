"""Converting a function that runs a model's network to ONNX, in float32 or int8.

A DINOv2 encoder's blocks bypass tf2onnx. The traced function returns their inputs and takes their result as a
placeholder, and `TransformerBuilder`'s nodes then connect the two.
"""

from collections.abc import Callable, Mapping, Sequence

import onnx
import tensorflow as tf

from agriseg_tf.export.onnx_builder import insert_subgraph
from agriseg_tf.export.onnx_conversion import convert_function
from agriseg_tf.export.onnx_int8_transformer import Int8TransformerBuilder
from agriseg_tf.export.onnx_transformer import TransformerBuilder, compute_transformer_inputs
from agriseg_tf.export.quantization import ModelInputs, measure_activations, quantize_convolutions
from agriseg_tf.export.serving_graph import ENCODER_PIXELS, NetworkFunction, ServingGraph
from agriseg_tf.inference.graph import Tensors
from agriseg_tf.resizing import get_spatial_size, resize_images

_FEATURES = "encoder_features"


class OnnxNetwork:
    """One converted function, from which models of either precision are built.

    Args:
        graph: The model and its export options.
        specs: The function's inputs.
        function: Takes a replacement for `graph.run_network`, which it must call once, and then the inputs.
        dimension_names: For each input that has unknown dimensions, their names in order.
    """

    def __init__(
        self,
        graph: ServingGraph,
        specs: Sequence[tf.TensorSpec],
        function: Callable[..., Tensors],
        dimension_names: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        self._graph, self._encoder = graph, graph.encoder
        self._transformer_inputs: Tensors = {}

        def run_function(*tensors: tf.Tensor) -> Tensors:
            if not self._encoder:
                return function(graph.run_network, *tensors)
            *inputs, features = tensors
            return function(self._bypass_transformer(features), *inputs) | self._transformer_inputs

        if self._encoder:
            specs = [
                *specs,
                tf.TensorSpec((None, self._encoder.width * len(self._encoder.taps)), name=_FEATURES),
            ]
        traced = tf.function(run_function, input_signature=specs, autograph=False)
        graph.check_ops(traced)
        #: The shape of each of the function's results.
        self.output_shapes = {
            name: tensor.shape
            for name, tensor in traced.get_concrete_function().structured_outputs.items()
            if name not in self._transformer_inputs
        }
        self._host = convert_function(traced, {**(dimension_names or {}), _FEATURES: ("patches",)})
        if self._encoder:
            _remove_half_precision(self._host.graph)

    def build_float_model(self, *, use_contrib_ops: bool = False) -> onnx.ModelProto:
        """Return the model in float32. With `use_contrib_ops` it is faster, but runs only in ONNX Runtime."""
        return (
            self._insert_blocks(TransformerBuilder(self._encoder, use_contrib_ops))
            if self._encoder
            else self._host
        )

    def build_int8_model(self, calibration_inputs: Sequence[ModelInputs]) -> onnx.ModelProto:
        """Return the model with its transformer and large convolutions in int8."""
        model = self._host
        if self._encoder:
            builder = TransformerBuilder(self._encoder)
            stats = measure_activations(self._insert_blocks(builder), builder.activations, calibration_inputs)
            model = self._insert_blocks(Int8TransformerBuilder(self._encoder, stats))
        return quantize_convolutions(model, calibration_inputs)

    def _insert_blocks(self, builder: TransformerBuilder) -> onnx.ModelProto:
        return insert_subgraph(self._host, builder, self._transformer_inputs, builder.add_blocks(), _FEATURES)

    def _bypass_transformer(self, features: tf.Tensor) -> NetworkFunction:
        def run_network(sample: Tensors) -> Tensors:
            assert self._encoder
            sample = dict(sample)
            if (pixels := sample.pop(ENCODER_PIXELS, None)) is None:
                working_size = self._graph.model.data_loader.size(get_spatial_size(sample["images"]))
                pixels = resize_images(self._graph.compute_view(sample), working_size)
            with self._graph.use_module_weights():
                patch_grid = self._encoder.embed_patches(pixels)
                self._transformer_inputs = compute_transformer_inputs(self._encoder, patch_grid)
            size = get_spatial_size(patch_grid[None])
            feature_grid = tf.reshape(features, [1, size[0], size[1], features.shape[-1]])
            return self._graph.run_network(sample | {"features": feature_grid})

        return run_network


def _remove_half_precision(graph: onnx.GraphProto) -> None:
    """Keep the features in float32. The Keras model rounds them to float16 only to match its feature cache."""
    for node in graph.node:
        if node.op_type == "Cast" and node.attribute[0].i == onnx.TensorProto.FLOAT16:
            node.attribute[0].i = onnx.TensorProto.FLOAT
