"""A camera's pose on the vehicle. `runtime.ground_projection` has the formulas."""

from dataclasses import asdict, dataclass, fields
from numbers import Real
from typing import cast

from agriseg_tf.errors import DataError
from agriseg_tf.io.json_files import read_json, write_json
from agriseg_tf.io.paths import PathLike

FORMAT_VERSION = 1

_RANGES = {
    "height": (0.01, 1000, "metres"),
    "pitch": (-90, 90, "degrees"),
    "roll": (-360, 360, "degrees"),
    "yaw": (-360, 360, "degrees"),
    "x": (-100, 100, "metres"),
    "y": (-100, 100, "metres"),
}


@dataclass(frozen=True)
class Mount:
    """A camera's pose in the vehicle's frame of ROS's REP 103: x forward, y left, and the origin on the ground.

    Attributes:
        height: Metres from the ground to the lens.
        pitch: Degrees below the horizontal.
        roll: Degrees about the optical axis. Positive lowers the camera's right side.
        yaw: Degrees to the left of the vehicle's x axis.
        x: Metres ahead of the origin.
        y: Metres to the left of the origin.

    Raises:
        DataError: If a field is not a number within its range.
    """

    height: float
    pitch: float = 0.0
    roll: float = 0.0
    yaw: float = 0.0
    x: float = 0.0
    y: float = 0.0

    def __post_init__(self) -> None:
        for name, (minimum, maximum, unit) in _RANGES.items():
            value = getattr(self, name)
            if (
                isinstance(value, bool)
                or not isinstance(value, Real)
                or not minimum <= cast(float, value) <= maximum
            ):
                raise DataError(
                    f"A mount's {name} must be a number from {minimum} to {maximum} {unit}, not {value!r:.60}."
                )
            object.__setattr__(self, name, float(value))

    @classmethod
    def load(cls, path: PathLike) -> Mount:
        """Return the mount in the `mount.json` at `path`. Every field but `height` defaults to 0.

        Raises:
            DataError: If the file is missing or invalid, or has a newer format.
        """
        config, names = read_json(path, version=FORMAT_VERSION), [field.name for field in fields(cls)]
        # A misspelt angle would otherwise be 0.
        if unknown_names := sorted(config.keys() - names):
            raise DataError(
                f"{path} has the field {unknown_names[0]!r:.60}, but a mount has: {', '.join(names)}."
            )
        config.setdefault("height", None)
        try:
            return cls(**config)
        except DataError as error:
            raise DataError(f"{path}: {error}") from error

    def write_file(self, path: PathLike) -> None:
        """Write a `mount.json` atomically."""
        write_json(path, self.get_config(), version=FORMAT_VERSION)

    def get_config(self) -> dict[str, float]:
        """Return the fields, which are the `mount` argument of `runtime.ground_projection`."""
        return asdict(self)
