"""The named bands of a multispectral or high-bit-depth sensor, their normalization and their false-color view."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

COLOR_NAMES = "red", "green", "blue"
SAMPLE_TYPES = "8-bit", "16-bit", "floating-point"
#: Normalized values are clipped to these limits, so that outliers stay distinct from the ends of a band's range.
NORMALIZED_LIMITS = -255.0, 510.0
#: A sample of this magnitude or more is nodata, as NaN is.
NODATA_MAGNITUDE = 1e30


@dataclass(frozen=True)
class BandSet:
    """The bands of a dataset or model. Its images are (H, W, `len(bands)`) arrays of raw values, with NaN as nodata.

    Attributes:
        names: The lower-case name of each band, in the order of an image's last axis.
        patterns: For each band, the pattern of its file's name, or "" for a file that is named as the frame is.
        sample_types: For each band, one of `SAMPLE_TYPES`. Empty until a file has been read.
        ranges: For each band, the raw values that are normalized to 0 and 255. Empty until they are measured.
    """

    names: tuple[str, ...]
    patterns: tuple[str, ...]
    sample_types: tuple[str, ...] = ()
    ranges: tuple[tuple[float, float], ...] = ()

    def __len__(self) -> int:
        return len(self.names)

    def __str__(self) -> str:
        return ", ".join(self.names)

    @property
    def has_color(self) -> bool:
        """Whether the bands include red, green and blue, so that the view is in true color."""
        return set(COLOR_NAMES) <= set(self.names)

    @property
    def view_indices(self) -> tuple[int, int, int]:
        """The indices of the bands that the view shows as red, green and blue.

        A color band keeps its channel. Near-infrared stands in for green, so that plants look green, and red and
        blue stand in for each other, so that soil looks neutral.
        """
        others = [name for name in self.names if name not in COLOR_NAMES]

        def select_band(*candidates: str) -> str:
            name = next(name for name in candidates if name in self.names)
            if name in others:
                others.remove(name)
            return name

        green = select_band("green", "nir", *others, "red", "blue")
        red = select_band("red", "blue", *others, green)
        blue = select_band("blue", "red", *others, red)
        return self.names.index(red), self.names.index(green), self.names.index(blue)

    @property
    def channel_indices(self) -> tuple[int, ...]:
        """The band of each normalized channel: the three of the view, and then all others."""
        view_indices = self.view_indices
        return (*view_indices, *(index for index in range(len(self)) if index not in view_indices))

    def describe_view(self) -> str:
        """Return a sentence that states which bands pictures show."""
        red, green, blue = (self.names[index] for index in self.view_indices)
        return f"Pictures show the band {red} as red, {green} as green and {blue} as blue."

    def get_normalization(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the float32 offset and gain of each of `channel_indices`: a channel is (raw - offset) * gain."""
        low, high = np.array(self.ranges)[list(self.channel_indices)].T
        return low.astype(np.float32), (255 / (high - low)).astype(np.float32)

    def normalize_image(self, image: np.ndarray) -> np.ndarray:
        """Map raw values (..., C) to the float32 channels that a network takes. Nodata becomes 0."""
        offsets, gains = self.get_normalization()
        channels = np.take(image, self.channel_indices, -1).astype(np.float32, copy=False)
        channels = np.where(np.abs(channels) < NODATA_MAGNITUDE, channels, offsets)
        return np.clip((channels - offsets) * gains, *NORMALIZED_LIMITS)

    def render_view(self, image: np.ndarray) -> np.ndarray:
        """Map raw values (..., C) to the uint8 RGB view (..., 3)."""
        return np.rint(self.normalize_image(image)[..., :3].clip(0, 255)).astype(np.uint8)

    def describe_mismatch(self, channel_count: int | None, dtype: np.dtype) -> str | None:
        """Return the predicate of an error message if such an array cannot hold these bands, and otherwise None."""
        if channel_count != len(self) or dtype.kind not in "uif":
            return f"must have numbers for the model's {len(self)} bands in the last axis: {self}."
        if dtype.itemsize == 1 and set(self.sample_types) != {"8-bit"}:
            types = " and ".join(dict.fromkeys(self.sample_types))
            return f"the model's bands ({self}) are {types}. Pass the sensor's values unscaled."
        return None

    def get_config(self) -> dict[str, Any]:
        """Return the JSON-compatible form that models and exports store."""
        config = {name: list(values) for name, values in asdict(self).items()}
        return {**config, "ranges": [list(pair) for pair in self.ranges]}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> BandSet:
        """Parse the result of `get_config`.

        Raises:
            ValueError: If it is invalid.
        """
        try:
            names, patterns, types = (tuple(config[key]) for key in ("names", "patterns", "sample_types"))
            ranges = tuple((float(low), float(high)) for low, high in config["ranges"])
            is_valid = (
                0 < len(set(names)) == len(names) == len(patterns) == len(types) == len(ranges)
                and all(isinstance(text, str) for text in names + patterns)
                and set(types) <= set(SAMPLE_TYPES)
                and all(-math.inf < low < high < math.inf for low, high in ranges)
            )
        except (KeyError, TypeError, ValueError):
            is_valid = False
        if not is_valid:
            raise ValueError(
                f"`bands` is {config!r:.200}, but must give each band a distinct name, a pattern, a sample type and "
                "an increasing range"
            )
        return cls(names, patterns, types, ranges)


def get_sample_type(dtype: np.dtype) -> str:
    """Return the entry of `SAMPLE_TYPES` for `dtype`. Wider integers count as 16-bit, since Pillow widens those."""
    return SAMPLE_TYPES[2 if dtype.kind == "f" else min(dtype.itemsize - 1, 1)]
