"""A SavedModel, written as one version in TensorFlow Serving's directory layout."""

import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from agriseg_tf.export.image_decoding import decode_images
from agriseg_tf.export.serving_graph import GraphFunction, ServingGraph
from agriseg_tf.export.verification import LabelFunction
from agriseg_tf.inference.graph import PredictionField, Tensors
from agriseg_tf.ops import library
from agriseg_tf.resizing import get_spatial_size

LIBRARY_FILE = "libagriseg_ops.so"
WARM_UP_FILE = "assets.extra/tf_serving_warmup_requests"
TENSORS_FILE = "assets.extra/tensors.txt"

_ENCODED_SPEC = tf.TensorSpec((None,), tf.string, "image_bytes")


def get_version_directory(directory: Path, overwrite: bool) -> Path:
    """Return the directory of the next version, or with `overwrite` that of the newest."""
    names = [path.name for path in directory.iterdir()] if directory.exists() else []
    newest = max((name for name in names if name.isascii() and name.isdigit()), key=int, default="0")
    # A directory with a numeric name but no model, such as a year, is the user's data.
    replaces_newest = overwrite and (directory / newest / "saved_model.pb").is_file()
    return directory / (newest if replaces_newest else str(int(newest) + 1))


def write_model(
    directory: Path, graph: ServingGraph, warm_up_size: tuple[int, int], assets: list[Path]
) -> None:
    """Write `graph` with its four signatures, warm-up requests of `warm_up_size`, and the files `assets`.

    A model with bands has no "encoded" signature, since that decodes 8-bit RGB.
    """
    images_spec = graph.get_frame_spec()

    # One function for all signatures, so that the file holds the network and the solver once.
    @tf.function(input_signature=[images_spec])
    def solve_frames(images: tf.Tensor) -> tuple[Tensors, tf.Tensor]:
        outputs = graph.run_network(graph.preprocess_frames(images))
        return outputs, graph.solve_labels(outputs)

    def predict_frames(images: tf.Tensor, *extra_fields: PredictionField) -> Tensors:
        outputs, nodes = solve_frames(images)
        prediction = graph.build_prediction(
            outputs, get_spatial_size(images), ("labels", *extra_fields), nodes=nodes
        )
        return prediction | {"labels": tf.ensure_shape(prediction["labels"], images.shape[:3])}

    def create_signature(spec: tf.TensorSpec, function: Callable[[tf.Tensor], Tensors]) -> GraphFunction:
        return tf.function(function, input_signature=[spec], autograph=False)

    graph.check_ops(solve_frames)
    graph.module.assets = [tf.saved_model.Asset(str(path)) for path in assets]
    signatures = {
        "serving_default": create_signature(images_spec, lambda images: predict_frames(images)),
        "confidence": create_signature(images_spec, lambda images: predict_frames(images, "confidence")),
        "scores": create_signature(
            images_spec, lambda images: predict_frames(images, "confidence", "scores")
        ),
    }
    if not graph.model.bands:
        signatures["encoded"] = create_signature(
            _ENCODED_SPEC, lambda image_bytes: predict_frames(decode_images(image_bytes), "confidence")
        )
    tf.saved_model.save(graph.module, str(directory), signatures)
    _write_warm_up_requests(directory / WARM_UP_FILE, list(signatures), images_spec, warm_up_size)
    _write_tensor_names(directory, list(signatures))
    if graph.with_ops:
        shutil.copy(library.LIBRARY_PATH, directory / LIBRARY_FILE)


def load_label_function(directory: Path) -> LabelFunction:
    """Load one version, and return a function from a frame to its labels."""
    loaded = tf.saved_model.load(str(directory))
    return lambda frame: loaded.signatures["serving_default"](images=frame[None])["labels"].numpy()[0]


def _write_tensor_names(directory: Path, signatures: list[str]) -> None:
    """Write a line `SIGNATURE TENSOR OPERATION:INDEX` per tensor, so that a C program needs no protobuf library."""
    definitions = (
        SavedModel.FromString((directory / "saved_model.pb").read_bytes()).meta_graphs[0].signature_def
    )
    lines = (
        f"{signature} {key} {tensor.name}\n"
        for signature in signatures
        for tensors in (definitions[signature].inputs, definitions[signature].outputs)
        for key, tensor in sorted(tensors.items())
    )
    (directory / TENSORS_FILE).write_text("".join(lines))


def _write_warm_up_requests(
    path: Path, signatures: list[str], spec: tf.TensorSpec, size: tuple[int, int]
) -> None:
    """Write a `PredictionLog` for each signature. The frame is blank, so that the export contains no user data.

    The four nested fields are encoded by hand, since the package that defines them pins TensorFlow's version.
    """
    blank = np.full((*size, spec.shape[3]), 128, spec.dtype.as_numpy_dtype)
    path.parent.mkdir()
    with tf.io.TFRecordWriter(str(path)) as writer:
        for signature in signatures:
            name, value = spec.name, blank[None]
            if signature == "encoded":
                name, value = _ENCODED_SPEC.name, tf.io.encode_jpeg(blank)[None].numpy()
            tensor = tf.make_tensor_proto(value).SerializeToString()
            input_entry = _encode_field(1, name.encode()) + _encode_field(2, tensor)
            request = _encode_field(1, _encode_field(3, signature.encode())) + _encode_field(2, input_entry)
            writer.write(_encode_field(6, _encode_field(1, request)))


def _encode_field(field_number: int, content: bytes) -> bytes:
    """Encode a length-delimited protobuf field."""
    header, length = bytearray([field_number << 3 | 2]), len(content)
    while length > 0x7F:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*header, length]) + content
