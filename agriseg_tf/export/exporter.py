"""Writing an export, and verifying it before it replaces anything."""

import importlib.util
import logging
from collections import Counter
from pathlib import Path

import numpy as np

from agriseg_tf.camera import Camera, Mount
from agriseg_tf.camera.frame_geometry import create_measurer, select_frame_camera
from agriseg_tf.concurrency import get_cpu_count
from agriseg_tf.errors import UsageError
from agriseg_tf.export import class_metadata, litert_file, onnx_file, runtime_bundle, saved_model
from agriseg_tf.export.representative_data import (
    SAMPLE_COUNT,
    ExportSample,
    Samples,
    generate_samples,
    load_samples,
)
from agriseg_tf.export.result import ExportResult
from agriseg_tf.export.serving_graph import ServingGraph
from agriseg_tf.export.verification import ExportVerifier, VerificationResult
from agriseg_tf.io.atomic_write import open_temporary_directory
from agriseg_tf.io.output_directory import OutputDirectory, open_output
from agriseg_tf.io.paths import PathLike
from agriseg_tf.models import SegmentationModel
from agriseg_tf.runtime import Segmenter
from agriseg_tf.runtime.measurement import FrameMeasurer
from agriseg_tf.runtime.metadata import CLASSES_FILE

FORMATS = "savedmodel", "onnx", "litert"
PRECISIONS = "float32", "int8"
MAX_PIXELS = 4320 * 7680

# The formats that take one frame size: the module that writes each, and all of its files.
_FIXED_SIZE_WRITERS = {"onnx": onnx_file, "litert": litert_file}
_FILE_NAMES = {"onnx": (onnx_file.FILE, *runtime_bundle.FILES), "litert": (litert_file.FILE,)}

# int8 is calibrated on every other sample, so that the verification also covers frames that it has not seen.
_INT8_SAMPLE_COUNT, _CALIBRATION_STEP = 32, 2

_logger = logging.getLogger(__name__)


def export(
    model: SegmentationModel,
    folder: PathLike,
    format: str = "savedmodel",
    *,
    solver: str = "portable",
    precision: str = "float32",
    samples: Samples | None = None,
    size: tuple[int, int] | None = None,
    image_size: tuple[int, int] | None = None,
    corrected: bool = False,
    camera: Camera | None = None,
    mount: Mount | None = None,
    min_agreement: float | None = None,
    overwrite: bool = False,
) -> ExportResult:
    """Export a model, as `agriseg export` does. An export that fails verification leaves no files.

    Args:
        model: A model of any family, with the class bias that it should be served with.
        folder: The output directory. It gets the SavedModel's next version (`1/` at first), or `model.tflite`, or
            `model.onnx` and its runner.
        format: One of `FORMATS`.
        solver: "portable" for built-in ops only, or "op" to embed the compiled ops in a SavedModel.
        precision: One of `PRECISIONS`. "int8" quantizes the network of an ONNX export, and needs real samples.
        samples: The source of the verification frames. By default, the model's training data.
        size: The (height, width) of the frames that an ONNX or LiteRT file takes. By default, that of the samples.
        image_size: The working size (height, width) of the network. By default, the model's.
        corrected: The served frames will already have the model's lens correction.
        camera: The served frames' intrinsics, for an ONNX runner's measurements only. By default, the model's camera.
        mount: The camera's pose, for the runner's measurements in metres and its occupancy grid.
        min_agreement: The fraction of pixels that must get `predict`'s label. It replaces the default criterion,
            which is a loss of at most 1 point of mIoU and 1% of the living pixels.
        overwrite: Replace the SavedModel's newest version, or this format's files and any of another model.

    Returns:
        The path, and the result of the verification.

    Raises:
        UsageError: If an option is invalid, or files are in the way.
        DataError: If the samples cannot be used, or the export fails verification.
        ImportError: If the format's extra is not installed.
    """
    # Keras's name for the format.
    format = "savedmodel" if format == "tf_saved_model" else format
    _check_options(format, solver, size, min_agreement)
    is_synthetic = samples is None and model.export_samples is None
    _check_precision(precision, format, is_synthetic)
    model = model.with_image_size(image_size)
    _warn_about_classes(model)
    if (camera or mount) and format != "onnx":
        raise UsageError(
            f"`camera` and `mount` are for the runner, which needs `format='onnx'`, not {format}."
        )
    correction = None if corrected else model.camera
    frame_camera = select_frame_camera(camera, correction, model.camera)
    measurer = create_measurer(model.classes.names, model.classes.roles, frame_camera, mount)
    frames = _get_samples(
        model, samples, size, correction, _INT8_SAMPLE_COUNT if precision == "int8" else SAMPLE_COUNT
    )
    size = size or Counter(frame.image.shape[:2] for frame in frames).most_common(1)[0][0]
    if format in _FIXED_SIZE_WRITERS:
        frames = [frame.resize_to(size) for frame in frames]
    if correction:
        for frame in frames:
            correction.check_size(frame.image.shape[:2], "A frame for the export")
    graph = ServingGraph(model, correction, with_ops=solver == "op", precision=precision)
    _logger.info("Predicting the sample frames (%d) for the verification.", len(frames))
    verifier = ExportVerifier(graph, frames, min_agreement)
    with open_output(folder, "export", overwrite=overwrite) as output:
        if format in _FIXED_SIZE_WRITERS:
            images = [frame.image for frame in frames[::_CALIBRATION_STEP]]
            path, verified, runner = _export_fixed_size(output, format, graph, images, verifier, measurer)
        else:
            (path, verified), runner = _export_saved_model(output, graph, size, verifier), None
    if is_synthetic:
        _logger.warning("The export was verified on synthetic frames only. To use real ones, pass `samples`.")
    fixed_size = size if format in _FIXED_SIZE_WRITERS else None
    return ExportResult(
        path, fixed_size, correction is not None, *verified, runner, len(frames), is_synthetic
    )


def _export_saved_model(
    output: OutputDirectory, graph: ServingGraph, size: tuple[int, int], verifier: ExportVerifier
) -> tuple[Path, VerificationResult]:
    path = saved_model.get_version_directory(output.path, output.overwrite)
    output.check_replaceable(path.name)
    replaces_version = path.exists()
    with output.replace_atomically(path.name) as staging, open_temporary_directory(output.path) as assets:
        _logger.info("Writing the SavedModel.")
        classes_path = class_metadata.write_metadata(assets, class_metadata.build_metadata(graph))
        saved_model.write_model(staging / path.name, graph, size, [classes_path])
        _logger.info("Verifying the SavedModel.")
        verified = verifier.verify_export(saved_model.load_label_function(staging / path.name))
    if replaces_version:
        _logger.warning(
            "A running TensorFlow Serving will not load version %s again. Restart it, or export without `overwrite`.",
            path.name,
        )
    return path, verified


def _export_fixed_size(
    output: OutputDirectory,
    format: str,
    graph: ServingGraph,
    images: list[np.ndarray],
    verifier: ExportVerifier,
    measurer: FrameMeasurer,
) -> tuple[Path, VerificationResult, VerificationResult | None]:
    """Write an ONNX or LiteRT export. Both formats of one model may share a directory; another model's are removed."""
    writer, names, metadata = (
        _FIXED_SIZE_WRITERS[format],
        list(_FILE_NAMES[format]),
        class_metadata.build_metadata(graph),
    )
    is_same_model, stale_formats = class_metadata.has_metadata(output.path, metadata), []
    if not is_same_model:
        other_names = [name for other in _FILE_NAMES if other != format for name in _FILE_NAMES[other]]
        stale_names = [name for name in other_names if (output.path / name).exists()]
        stale_formats = [other.FILE for other in _FIXED_SIZE_WRITERS.values() if other.FILE in stale_names]
        names = [CLASSES_FILE, *names, *stale_names]
    output.check_replaceable(*names)
    with output.replace_atomically(*names) as staging:
        class_metadata.write_metadata(staging, metadata)
        _logger.info("Converting the model to %s.", writer.FILE)
        writer.write_model(staging / writer.FILE, graph, images)
        _logger.info("Verifying %s.", writer.FILE)
        verified, runner = verifier.verify_export(writer.load_label_function(staging / writer.FILE)), None
        if format == "onnx":
            _logger.info("Converting the graphs of %s.", runtime_bundle.ENTRY_POINT_FILE)
            runtime_bundle.write_bundle(staging, graph, images, measurer)
            _logger.info("Verifying %s.", runtime_bundle.ENTRY_POINT_FILE)
            runner = _verify_runner(staging, verifier)
        if is_same_model:
            (staging / CLASSES_FILE).unlink()
    for name in stale_formats:
        _logger.warning("Removed %s, which was an export of another model.", output.path / name)
    return output.path / writer.FILE, verified, runner


def _verify_runner(directory: Path, verifier: ExportVerifier) -> VerificationResult:
    segmenter = Segmenter(directory, threads=get_cpu_count())

    def label_without_history(frame: np.ndarray) -> np.ndarray:
        segmenter.reset()
        return segmenter(frame).labels

    return verifier.verify_export(label_without_history, timed_function=segmenter)


def _get_samples(
    model: SegmentationModel,
    samples: Samples | None,
    size: tuple[int, int] | None,
    camera: Camera | None,
    count: int,
) -> list[ExportSample]:
    if samples is not None:
        return load_samples(samples, model.classes, camera, count=count, bands=model.bands)
    if model.export_samples is not None:
        # A model's training frames have its lens correction, whatever their metadata says.
        return load_samples(
            model.export_samples, model.classes, camera, corrected=True, count=count, bands=model.bands
        )
    return generate_samples(size or (model.camera.size if model.camera else None), model.bands)


def _warn_about_classes(model: SegmentationModel) -> None:
    if not model.classes.get_role_indices("living"):
        _logger.warning(
            "No class has the role 'living', so this export does not protect people or animals in temporal "
            "smoothing, and its verification does not check them. Set the role column of classes.csv before training."
        )
    if model.never_predicted:
        _logger.warning(
            "This model never predicts %s on its validation set. Label more examples or train longer before you "
            "deploy it.",
            ", ".join(model.never_predicted),
        )


def _check_precision(precision: str, format: str, is_synthetic: bool) -> None:
    if precision not in PRECISIONS:
        raise UsageError(f"`precision` is {precision!r}, but must be one of: {', '.join(PRECISIONS)}.")
    if precision == "int8" and format != "onnx":
        raise UsageError(f"`precision='int8'` needs `format='onnx'`, not {format}.")
    if precision == "int8" and is_synthetic:
        raise UsageError(
            "`precision='int8'` is calibrated and verified on real frames, but this model stores none. Pass "
            "`samples`: a dataset, or a directory of images from the camera."
        )


def _check_options(
    format: str, solver: str, size: tuple[int, int] | None, min_agreement: float | None
) -> None:
    if format not in FORMATS:
        raise UsageError(f"`format` is {format!r}, but must be one of: {', '.join(FORMATS)}.")
    if solver not in ("portable", "op"):
        raise UsageError(f"`solver` is {solver!r}, but must be 'portable' or 'op'.")
    if min_agreement is not None and not 0 <= min_agreement <= 1:
        raise UsageError(
            f"`min_agreement` is {min_agreement}, but must be a fraction from 0 to 1, such as 0.99."
        )
    if size is not None and format not in _FIXED_SIZE_WRITERS:
        raise UsageError("A SavedModel takes frames of any size. Omit `size`.")
    if size is not None and (min(size) < 2 or size[0] * size[1] > MAX_PIXELS):
        raise UsageError(f"`size` is {size[0]}x{size[1]}, but must be from 2x2 up to the area of 4320x7680.")
    if format in _FIXED_SIZE_WRITERS:
        if solver == "op":
            raise UsageError(
                f"Only TensorFlow can run the op, so `solver='op'` needs a SavedModel, not {format}."
            )
        required = _FIXED_SIZE_WRITERS[format].REQUIRED_MODULES
        if missing := [name for name in required if importlib.util.find_spec(name) is None]:
            raise ImportError(
                f"`format='{format}'` needs {', '.join(missing)}: pip install '.[{format}]' in the checkout"
            )
