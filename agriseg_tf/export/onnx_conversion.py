"""Converting a `tf.function` with tf2onnx, and correcting the result. Importing this module needs the extra `onnx`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import tf2onnx
from onnx import helper, numpy_helper

from agriseg_tf.export.serving_graph import GraphFunction

# Old enough for the runtimes that embedded boards ship with.
OPSET = 17
_PLACEHOLDER_DOMAIN = "agriseg.placeholder"
_CATCH_ERRORS_VARIABLE = "TF2ONNX_CATCH_ERRORS"


def convert_function(
    function: GraphFunction, dimension_names: Mapping[str, Sequence[str]] | None = None
) -> onnx.ModelProto:
    """Convert a function that has an input signature.

    Args:
        dimension_names: For each input that has unknown dimensions, their names in order.
    """
    with _disable_graph_backups():
        model, _ = tf2onnx.convert.from_function(
            function, function.input_signature, opset=OPSET, custom_ops={"Erfc": _PLACEHOLDER_DOMAIN}
        )
    for value in model.graph.input:
        unknown = [
            dimension for dimension in value.type.tensor_type.shape.dim if dimension.HasField("dim_param")
        ]
        if unknown and dimension_names:
            for dimension, name in zip(unknown, dimension_names[value.name], strict=True):
                dimension.dim_param = name
    _expand_erfc(model)
    _merge_convolution_biases(model.graph)
    _round_resize_scales_up(model.graph)
    _replace_slow_gathers(model)
    return model


def save_model(model: onnx.ModelProto, path: Path) -> None:
    """Validate a model and write it."""
    onnx.checker.check_model(model)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)


@contextmanager
def _disable_graph_backups() -> Iterator[None]:
    """Keep tf2onnx from copying the graph before each optimizer pass, which takes most of a conversion's time."""
    is_set_by_user = _CATCH_ERRORS_VARIABLE in os.environ
    os.environ.setdefault(_CATCH_ERRORS_VARIABLE, "false")
    try:
        yield
    finally:
        if not is_set_by_user:
            del os.environ[_CATCH_ERRORS_VARIABLE]


def _expand_erfc(model: onnx.ModelProto) -> None:
    """Rewrite erfc, which TensorFlow's GELU uses and ONNX lacks, as 1 - erf."""
    graph = model.graph
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Erfc":
            one, erf = f"{node.output[0]}/one", f"{node.output[0]}/erf"
            graph.initializer.append(numpy_helper.from_array(np.ones((), np.float32), one))
            erf_node = helper.make_node("Erf", node.input, [erf])
            node.CopyFrom(helper.make_node("Sub", [one, erf], node.output))
            graph.node.insert(index, erf_node)
    for opset in [opset for opset in model.opset_import if opset.domain == _PLACEHOLDER_DOMAIN]:
        model.opset_import.remove(opset)


def _merge_convolution_biases(graph: onnx.GraphProto) -> None:
    """Sum a Conv's biases. tf2onnx appends each consecutive BiasAdd, such as a class bias, as another input."""
    initializers = {initializer.name: initializer for initializer in graph.initializer}
    for node in graph.node:
        if node.op_type == "Conv" and len(node.input) > 3:
            bias = np.sum([numpy_helper.to_array(initializers[name]) for name in node.input[2:]], 0)
            bias_names = set(node.input[2:])
            node.input[2:] = [f"{node.output[0]}/bias"]
            graph.initializer.append(numpy_helper.from_array(bias, node.input[2]))
            # ONNX Runtime warns about unused initializers.
            for name in bias_names - {name for other in graph.node for name in other.input}:
                graph.initializer.remove(initializers[name])


def _round_resize_scales_up(graph: onnx.GraphProto) -> None:
    """Make each fixed-size Resize produce exactly its size.

    tf2onnx expresses the size as float32 scale factors, and runtimes round their product with the input size down, so
    96 can become 95. The next larger float32 is never below the exact ratio.
    """
    scale_names = {node.input[2] for node in graph.node if node.op_type == "Resize"}
    for initializer in graph.initializer:
        if initializer.name in scale_names:
            scales = numpy_helper.to_array(initializer)
            scales = np.where(scales % 1 == 0, scales, np.nextafter(scales, np.float32(np.inf)))
            initializer.CopyFrom(numpy_helper.from_array(scales, initializer.name))


def _replace_slow_gathers(model: onnx.ModelProto) -> None:
    """Replace Gather along the last axis, where ONNX Runtime copies each element separately, by GatherElements."""
    graph = model.graph
    shapes = {initializer.name: list(initializer.dims) for initializer in graph.initializer}
    for value in onnx.shape_inference.infer_shapes(model).graph.value_info:
        shapes[value.name] = [dimension.dim_value for dimension in value.type.tensor_type.shape.dim]
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type != "Gather":
            continue
        data_shape, index_shape = (shapes.get(name, []) for name in node.input)
        axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)
        if len(index_shape) == len(data_shape) == 1:
            node.op_type = "GatherElements"
        elif len(index_shape) == 1 and axis == len(data_shape) - 1 and all(data_shape + index_shape):
            shape, expanded_indices = f"{node.output[0]}/shape", f"{node.output[0]}/indices"
            graph.initializer.append(numpy_helper.from_array(np.array(data_shape[:-1] + index_shape), shape))
            expand_node = helper.make_node("Expand", [node.input[1], shape], [expanded_indices])
            node.op_type, node.input[1] = "GatherElements", expanded_indices
            graph.node.insert(index, expand_node)
