"""Calibrating a `Camera` from images of a chessboard."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
from tqdm import tqdm

from agriseg_tf.camera import Camera
from agriseg_tf.capture.chessboard import compute_line_deviation, find_corners
from agriseg_tf.capture.intrinsics_solver import fit_intrinsics
from agriseg_tf.data.frame_metadata import read_frame_metadata
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.io.input_tracker import InputTracker, format_truncated_list
from agriseg_tf.io.paths import PathLike
from agriseg_tf.media.discovery import find_media, is_top_level_input, open_sources
from agriseg_tf.media.images import read_image

MIN_IMAGE_COUNT = 3
MAX_IMAGE_COUNT = 500
FRAMES_PER_VIDEO = 40

_MAX_FOCAL_UNCERTAINTY = 0.02
# The largest RMS reprojection error, as a fraction of the image's longer edge.
_MAX_RELATIVE_ERROR = 0.003
_MAX_SAMPLING_RATE = 2
_DUPLICATE_VIEW_PIXELS = 2


@dataclass(frozen=True)
class LensCalibration:
    """The result of `calibrate`. Errors and deviations are root mean squares, in pixels.

    Attributes:
        camera: The fitted camera.
        error: The reprojection error of all corners.
        line_deviations: The corners' distance from straight rows and columns, before and after undistortion.
        coverage: The fraction of the image inside the convex hull of all corners. The rest is extrapolated.
        image_errors: The reprojection error of each image in the fit, by name.
        skipped: The reason why each other image was skipped.
        notes: Warnings about unused files.
    """

    camera: Camera
    error: float
    line_deviations: tuple[float, float]
    coverage: float
    image_errors: dict[str, float]
    skipped: list[str]
    notes: list[str]


class _BoardView(NamedTuple):
    name: str
    image_size: tuple[int, int]
    corners: np.ndarray


def calibrate(
    inputs: PathLike | Sequence[PathLike],
    board: tuple[int, int],
    *,
    topic: str | None = None,
    bit_depth: int | None = None,
) -> LensCalibration:
    """Fit a fisheye model to images of a flat chessboard.

    Args:
        inputs: Images, videos, bags, or directories of them, in the recording mode that will be undistorted.
        board: The number of inner corners, where four squares meet, as (columns, rows).
        topic: The camera topic, for a bag that has several.
        bit_depth: The number of significant bits in a bag's 16-bit images.

    Returns:
        The camera, and the measurements of its accuracy.

    Raises:
        DataError: If the images do not determine the intrinsics.
        UsageError: If `board` is out of range.
    """
    columns, rows = board
    if not all(3 <= corner_count <= 100 for corner_count in board):
        raise UsageError(f"`board` must have 3 to 100 inner corners in each direction, not {columns}x{rows}.")
    input_tracker, skipped = InputTracker(inputs), list[str]()
    views = _detect_boards(_read_images(input_tracker, topic, bit_depth, skipped), board, skipped)
    while True:
        if len(views) < MIN_IMAGE_COUNT:
            raise DataError(
                f"Only {len(views)} of the images can be used, but {MIN_IMAGE_COUNT} are required. `board` counts "
                f"inner corners, so a board of {columns}x{rows} squares is {columns - 1}x{rows - 1}."
                + "".join(f"\n  {reason}" for reason in skipped[:20])
            )
        size, corners = views[0].image_size, np.stack([view.corners for view in views])
        fit = fit_intrinsics(corners, size)
        worst_index = int(fit.image_errors.argmax())
        if fit.image_errors[worst_index] <= max(3 * np.median(fit.image_errors), 0.001 * max(size)):
            break
        skipped.append(
            f"{views.pop(worst_index).name} is an outlier, with a reprojection error of "
            f"{fit.image_errors[worst_index]:.1f} pixels. It may be blurred, or the board may be bent."
        )

    error = float(np.sqrt(np.mean(fit.image_errors**2)))
    if not error <= _MAX_RELATIVE_ERROR * max(size):
        raise DataError(
            f"No fisheye model fits these images: the lowest reprojection error is {error:.1f} pixels. Use a flat "
            "board and one camera, with stabilization and zoom turned off."
        )
    if not fit.focal_uncertainty <= _MAX_FOCAL_UNCERTAINTY:
        raise DataError(
            "These images are too similar to determine the focal length. Add images with the board close to the "
            "camera, tilted in several directions, and reaching into the corners."
        )
    fx, fy, cx, cy, k1, k2, k3, k4 = fit.intrinsics.tolist()
    camera = Camera(size, (fx, fy), (cx, cy), (k1, k2, k3, k4))
    hull = cv2.convexHull(corners.reshape(-1, 2).astype(np.float32))
    return LensCalibration(
        camera,
        error,
        (compute_line_deviation(corners), compute_line_deviation(camera.undistort_points(corners))),
        cv2.contourArea(hull) / (size[0] * size[1]),
        {view.name: float(image_error) for view, image_error in zip(views, fit.image_errors, strict=True)},
        skipped,
        input_tracker.format_warnings(),
    )


def _read_images(
    input_tracker: InputTracker, topic: str | None, bit_depth: int | None, skipped: list[str]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and pixels of each still image, and of about `FRAMES_PER_VIDEO` frames of each clip."""
    image_paths, clip_paths = find_media(input_tracker, partial(is_top_level_input, input_tracker))
    if not 0 < (file_count := len(image_paths) + len(clip_paths)) <= MAX_IMAGE_COUNT:
        raise DataError(
            f"There are {file_count} images or videos in {format_truncated_list(input_tracker.inputs)}, not 1 to "
            f"{MAX_IMAGE_COUNT}. About 20 images of a chessboard are enough. "
            + " ".join(input_tracker.format_warnings())
        )
    sources = open_sources(clip_paths, topic, input_tracker, skipped, bit_depth)
    for path in tqdm([*image_paths, *sources], "Detecting the board", leave=False, delay=1, disable=None):
        try:
            if source := sources.get(path):
                rate = min(
                    _MAX_SAMPLING_RATE, FRAMES_PER_VIDEO / (source.measure_duration() or FRAMES_PER_VIDEO)
                )
                for time, image in source.read_frames(rate):
                    yield f"{source.name} at {time:.1f} s", image
                skipped += filter(None, [source.corruption_warning])
            elif read_frame_metadata(path, {}).camera:
                skipped.append(f"{path} is already undistorted.")
            else:
                yield str(path), read_image(path)
        except DataError as error:
            skipped.append(str(error))


def _detect_boards(
    images: Iterator[tuple[str, np.ndarray]], board: tuple[int, int], skipped: list[str]
) -> list[_BoardView]:
    """Return the distinct views of the board, in images of the most common size."""
    views: list[_BoardView] = []
    for name, image in images:
        if (corners := find_corners(image, board)) is None:
            skipped.append(f"In {name}, not all {board[0]}x{board[1]} inner corners were found.")
            continue
        # A repeated view would lower the estimated uncertainty without adding information.
        duplicates = (view for view in views if np.abs(view.corners - corners).max() < _DUPLICATE_VIEW_PIXELS)
        if duplicate := next(duplicates, None):
            skipped.append(f"{name} shows the same view as {duplicate.name}.")
        else:
            views.append(_BoardView(name, image.shape[:2], corners))
    size_counts = Counter(view.image_size for view in views)
    common_size = max(size_counts, key=size_counts.__getitem__, default=(0, 0))
    skipped += [
        "{} is {}x{} (height x width), but most are {}x{}.".format(view.name, *view.image_size, *common_size)
        for view in views
        if view.image_size != common_size
    ]
    return [view for view in views if view.image_size == common_size][:MAX_IMAGE_COUNT]
