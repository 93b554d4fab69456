"""The intrinsics of a camera, and undistorting its frames. `runtime.undistortion` has the formulas."""

import math
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from agriseg_tf.camera.calibration_files import YAML_SUFFIXES, read_calibration_yaml
from agriseg_tf.errors import DataError
from agriseg_tf.io.json_files import read_json, write_json
from agriseg_tf.io.paths import PathLike
from agriseg_tf.runtime import undistortion

#: The format version of a camera file of each model. Version 2 adds "model".
FORMAT_VERSIONS = {"fisheye": 1, "pinhole": 2}

#: Each preset's frame size, and its vertical, horizontal and diagonal field of view in degrees.
PRESETS = {"gopro-hero3": ((1080, 1920), (69.5, 118.2, 133.6))}

# Accepts 854x480 and 2704x1520 as 16:9, and rejects 17:9.
_ASPECT_RATIO_TOLERANCE = 0.01
# A pinhole view cannot reach 90° from the axis, and well before that its periphery takes up most of the pixels.
_MAX_VIEW_ANGLE = math.radians(75)
# Far beyond any real lens, and small enough that nothing overflows in float32.
_MAX_MAGNITUDE = 1e9
_FIELD_LENGTHS = {"size": 2, "focal": 2, "centre": 2, "distortion": 4}
_PINHOLE_COEFFICIENT_COUNT = 8


@dataclass(frozen=True)
class Camera:
    """A lens and its sensor.

    The "fisheye" model is Kannala and Brandt's, as in `cv2.fisheye`: a ray at angle θ from the axis is projected to a
    distance of `focal * θ (1 + k1 θ² + k2 θ⁴ + k3 θ⁶ + k4 θ⁸)` from `centre`. The "pinhole" model is that of
    `cv2.projectPoints`, with radial and tangential distortion.

    An undistorted frame is the widest pinhole view that has the raw frame's size and principal point and that samples
    no pixel outside the raw frame.

    Attributes:
        size: The (height, width) that the other fields refer to. The camera applies to any size of that aspect ratio.
        focal: The (x, y) focal lengths in pixels.
        centre: The (x, y) principal point, with the center of the first pixel at 0.
        distortion: For a fisheye, k1 to k4. For a pinhole, k1, k2, p1, p2, k3, k4, k5 and k6; omitted ones are 0.
        model: "fisheye" or "pinhole".

    Raises:
        DataError: If a field has the wrong length or an impossible value.

    Example:
        >>> Camera.load("gopro-hero3").undistort_image(np.zeros((360, 640, 3), np.uint8)).shape
        (360, 640, 3)
    """

    size: tuple[int, int]
    focal: tuple[float, float]
    centre: tuple[float, float]
    distortion: tuple[float, ...]
    # Stored digests include the `repr`, in which the length of `distortion` identifies the model.
    model: str = field(default="fisheye", repr=False)

    def __post_init__(self) -> None:
        if self.model not in tuple(FORMAT_VERSIONS):
            raise DataError(f"A camera's model must be 'fisheye' or 'pinhole', not {self.model!r:.200}.")
        for name, length in _FIELD_LENGTHS.items():
            value = getattr(self, name)
            try:
                numbers = np.array(value, float).ravel()
                if name == "distortion" and self.model == "pinhole":
                    length = _PINHOLE_COEFFICIENT_COUNT
                    numbers = np.pad(numbers, (0, length - len(numbers)))
                numbers = numbers.reshape(length)
            except TypeError, ValueError, OverflowError:
                numbers = np.array([math.nan])
            if not (np.abs(numbers) < _MAX_MAGNITUDE).all():
                raise DataError(
                    f"A camera's {name} must be {length} numbers within ±{_MAX_MAGNITUDE:g}, not {value!r:.200}."
                )
            object.__setattr__(self, name, tuple(map(int if name == "size" else float, numbers)))
        (x, y), (height, width) = self.centre, self.size
        if min(self.focal) < 1 or not (0 < x < width - 1 and 0 < y < height - 1):
            raise DataError(
                f"A camera's focal must be at least 1 pixel and its centre inside the frame. Received {self}."
            )

    @classmethod
    def from_field_of_view(cls, size: tuple[int, int], degrees: tuple[float, float, float]) -> Camera:
        """Create the camera that has exactly a data sheet's field of view.

        Args:
            size: The frame's (height, width).
            degrees: The vertical, horizontal and diagonal field of view.
        """
        height, width = size
        angles = np.radians(degrees)[:, None] / 2
        radii = np.array([height, width, math.hypot(height, width)]) / 2
        focal, cubic, quintic = np.linalg.solve(angles ** [1, 3, 5], radii)
        # Rounded, so that the result is identical on every platform.
        k1, k2, focal = round(cubic / focal, 6), round(quintic / focal, 6), round(focal, 3)
        return cls(size, (focal, focal), ((width - 1) / 2, (height - 1) / 2), (k1, k2, 0, 0))

    @classmethod
    def load(cls, source: PathLike) -> Camera:
        """Return the preset named `source`, or else read the camera file at that path.

        Raises:
            DataError: If `source` is neither, or the file is invalid.
        """
        if str(source) in PRESETS:
            return cls.from_field_of_view(*PRESETS[str(source)])
        if not Path(source).is_file():
            raise DataError(
                f"{source} is neither a camera file, which `agriseg calibrate` writes, nor a preset: "
                f"{', '.join(PRESETS)}."
            )
        return cls.read_file(source)

    @classmethod
    def read_file(cls, path: PathLike) -> Camera:
        """Read a `camera.json`, or a ROS or OpenCV calibration file whose name ends in `.yaml` or `.yml`.

        Raises:
            DataError: If the file is invalid or has a newer format.
        """
        is_yaml = Path(path).suffix.lower() in YAML_SUFFIXES
        config = (
            read_calibration_yaml(path) if is_yaml else read_json(path, version=max(FORMAT_VERSIONS.values()))
        )
        try:
            camera = cls.from_config(config)
            camera.undistorted_focal  # noqa: B018 (validates now, so that the error can name the file)
            return camera
        except DataError as error:
            raise DataError(f"{path}: {error} Write it again with `agriseg calibrate`.") from error

    def write_file(self, path: PathLike) -> None:
        """Write a `camera.json` atomically."""
        write_json(path, self.get_config(), version=FORMAT_VERSIONS[self.model])

    def get_config(self) -> dict[str, Any]:
        """Return the fields as JSON values. Digests of stored runs depend on this dictionary's `repr`."""
        config: dict[str, Any] = {name: list(getattr(self, name)) for name in _FIELD_LENGTHS}
        return config if self.model == "fisheye" else config | {"model": self.model}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Camera:
        """Create a camera from the result of `get_config`."""
        fields: list[Any] = [config.get(name) for name in _FIELD_LENGTHS]
        fields.append(config.get("model", "fisheye"))
        return cls(*fields)

    def get_undistorted_camera(self) -> Camera:
        """Return the pinhole camera, without distortion, that describes this camera's undistorted frames."""
        return Camera(self.size, (self.undistorted_focal,) * 2, self.centre, (), "pinhole")

    def get_lens_parameters(self) -> dict[str, Any]:
        """Return the `lens` argument of the functions in `runtime.undistortion`, which an export stores."""
        return self.get_config() | {
            "corrected_focal": self.undistorted_focal,
            "shape_tolerance": _ASPECT_RATIO_TOLERANCE,
        }

    def check_size(self, size: tuple[int, int], name: object = "The frame") -> None:
        """Check that a frame of `size` has this camera's aspect ratio.

        Raises:
            DataError: If it does not. The message starts with `name`.
        """
        if not undistortion.matches_aspect_ratio(self.get_lens_parameters(), *size):
            raise DataError(
                f"{name} is {size[0]}x{size[1]} (height x width), but the camera has the aspect ratio of "
                f"{self.size[0]}x{self.size[1]}. Calibrate with images taken in the same recording mode."
            )

    def compute_undistortion_maps(self, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the x and y to sample in a raw frame for each undistorted pixel, both float32 of shape `size`.

        Raises:
            DataError: If `size` has another aspect ratio than the camera.
        """
        self.check_size(size)
        return undistortion.compute_undistortion_maps(self.get_lens_parameters(), *size)

    def undistort_image(self, image: np.ndarray) -> np.ndarray:
        """Return a raw image undistorted bilinearly, with the same shape and dtype."""
        return undistortion.remap_image(image, _get_cached_maps(self, image.shape[:2]))

    def undistort_mask(self, mask: np.ndarray) -> np.ndarray:
        """Return the mask of a raw image, aligned with the undistorted image."""
        return undistortion.remap_image(mask, _get_cached_maps(self, mask.shape[:2]), cv2.INTER_NEAREST)

    def undistort_points(self, points: np.ndarray) -> np.ndarray:
        """Map (x, y) points of shape (..., 2) from the raw to the undistorted frame, both of `self.size`."""
        rays = undistortion.LensInverse(self.get_config()).undistort_pixels(np.asarray(points, float))
        return rays * self.undistorted_focal + self.centre

    def distort_image(self, image: np.ndarray) -> np.ndarray:
        """Return a raw image that undistorts to `image`. The periphery that undistortion crops is mirrored in."""
        scale = np.divide(self.size, image.shape[:2])[::-1]
        pixels = np.dstack(np.meshgrid(*map(np.arange, image.shape[1::-1])))
        sources = (self.undistort_points((pixels + 0.5) * scale - 0.5) + 0.5) / scale - 0.5
        return cv2.remap(
            image, sources.astype(np.float32), None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT
        )

    @cached_property
    def undistorted_focal(self) -> float:
        """The focal length of the pinhole view, in pixels of `self.size`."""
        (height, width), lens = self.size, self.get_config()
        columns, rows = self._sample_border()
        max_radius = np.hypot(columns - self.centre[0], rows - self.centre[1]).max()
        low = float(max_radius) / math.tan(min(undistortion.find_max_angle(lens), _MAX_VIEW_ANGLE))
        high = max_focal = low + 100 * max(self.focal)
        for _ in range(50):
            middle = (low + high) / 2
            x, y = undistortion.distort_pixels(lens, columns, rows, middle)
            is_inside = min(x.min(), y.min()) >= -0.5 and x.max() <= width - 0.5 and y.max() <= height - 0.5
            low, high = (low, middle) if is_inside else (middle, high)
        if high == max_focal:
            raise DataError(
                f"Invalid camera intrinsics: every undistorted view with a focal length up to {max_focal:.0f} pixels "
                f"extends outside the raw frame. Received {self}."
            )
        return high

    @property
    def retained_fraction(self) -> float:
        """The fraction of a raw frame's area that the undistorted frame shows."""
        border = undistortion.distort_pixels(
            self.get_config(), *self._sample_border(), self.undistorted_focal
        )
        return cv2.contourArea(np.stack(border, axis=-1).astype(np.float32)) / math.prod(self.size)

    @property
    def undistorted_field_of_view(self) -> tuple[float, float]:
        """The (vertical, horizontal) field of view of the undistorted frame, in degrees."""
        vertical, horizontal = np.degrees(2 * np.arctan(np.array(self.size) / 2 / self.undistorted_focal))
        return float(vertical), float(horizontal)

    def describe_view(self) -> str:
        """Return a sentence on how much of the raw frame the undistorted frame shows."""
        vertical, horizontal = self.undistorted_field_of_view
        return (
            f"The correction keeps {self.retained_fraction:.0%} of the raw image: "
            f"a view {horizontal:.0f}° wide and {vertical:.0f}° high."
        )

    def _sample_border(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the x and y of a closed polygon along the frame's border."""
        steps = np.linspace(0, 4, 1025)
        x, y = (np.interp(steps, range(5), corners) for corners in ([0, 1, 1, 0, 0], [0, 0, 1, 1, 0]))
        return x * self.size[1] - 0.5, y * self.size[0] - 0.5


@lru_cache(maxsize=4)
def _get_cached_maps(camera: Camera, size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    return camera.compute_undistortion_maps(size)
