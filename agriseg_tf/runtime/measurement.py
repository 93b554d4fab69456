"""The measurements of a prediction, as the JSON values that `measurements.jsonl` stores."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cv2
import numpy as np

from . import occupancy_grid
from .cover import GroundAreaTable, count_labels
from .crop_edge import find_crop_edge
from .crop_rows import RowTracker, find_crop_rows
from .ground_projection import GroundLine, GroundProjection
from .obstacles import OBSTACLE_ROLES, find_obstacles

#: For each measurement, the groups of roles from each of which a model needs a class.
REQUIRED_ROLES: dict[str, list[tuple[str, ...]]] = {
    "cover": [],
    "obstacles": [OBSTACLE_ROLES],
    "rows": [("crop",)],
    "edge": [("crop",), ("drivable",)],
}


class FrameMeasurer:
    """Measures one camera's predictions in order. Its only state between frames is the followed row.

    Args:
        class_names: The name of each label.
        roles: The role of each label.
        lens: `Camera.get_lens_parameters` of the camera that describes the labeled frames.
        mount: The result of `Mount.get_config`. It needs `lens`.
        error_type: The exception for an invalid argument.
    """

    def __init__(
        self,
        class_names: Sequence[str],
        roles: Sequence[str | None],
        lens: Mapping[str, Any] | None = None,
        mount: Mapping[str, float] | None = None,
        error_type: type[ValueError] = ValueError,
    ) -> None:
        self.class_names, self.roles, self.lens, self.mount = class_names, roles, lens, mount
        self._error_type, self._row_tracker = error_type, RowTracker()
        self._cache: dict[str, tuple[Any, Any]] = {}
        if mount and not lens:
            raise error_type("`mount` needs the intrinsics of the frames. Pass `camera` too.")
        if lens:
            self.get_projection(tuple(lens["size"]))

    @property
    def has_occupancy_grid(self) -> bool:
        """Whether there is a mount and a drivable class, which `compute_occupancy_grid` needs."""
        return bool(self.mount) and "drivable" in self.roles

    def reset(self) -> None:
        """Forget the followed row."""
        self._row_tracker.reset()

    def check_names(self, names: str | Sequence[str]) -> list[str]:
        """Return the measurements in `names`, which is a sequence or a comma-separated string.

        Raises:
            ValueError: If a name is unknown, or no class has a role that it needs.
        """
        names = [name.strip() for name in names.split(",")] if isinstance(names, str) else list(names)
        for name in names:
            if name not in REQUIRED_ROLES:
                raise self._error_type(f"`measure` has {name!r:.60}, but takes: {', '.join(REQUIRED_ROLES)}.")
            for roles in REQUIRED_ROLES[name]:
                self._check_roles(roles, f"Measuring {name}")
        return names

    def measure(self, result: Any, names: str | Sequence[str]) -> dict[str, Any]:
        """Return the measurements in `names` of a result with `labels` and `confidence`. See `BaseSegmenter`."""
        names, (labels, confidence) = self.check_names(names), self._get_arrays(result)
        projection, is_blind = self.get_projection(labels.shape), not (confidence[0, 0] or confidence.any())
        record: dict[str, Any] = {"blind": True} if is_blind else {}
        if "cover" in names:
            record.update(self._measure_cover(labels, projection))
        if "obstacles" in names:
            record["obstacles"] = [] if is_blind else self._measure_obstacles(labels, projection)
        if "rows" in names:
            record["rows"] = self._measure_rows(labels, confidence, projection, is_blind)
        if "edge" in names:
            record["edge"] = self._measure_edge(labels, confidence, projection)
        return record

    def compute_occupancy_grid(
        self,
        result: Any,
        resolution: float = occupancy_grid.RESOLUTION,
        max_range: float = occupancy_grid.MAX_RANGE,
        min_confidence: float = occupancy_grid.MIN_CONFIDENCE,
    ) -> np.ndarray:
        """Return the occupancy grid of a result with `labels` and `confidence`. See `BaseSegmenter`."""
        self._check_roles(("drivable",), "An occupancy grid")
        labels, confidence = self._get_arrays(result)
        if (projection := self.get_projection(labels.shape)) is None:
            raise self._error_type(
                "An occupancy grid needs `camera` and `mount`. Pass them to the export or the stream."
            )
        mapper = self._get_cached(occupancy_grid.OccupancyMapper, projection, resolution, max_range)
        return mapper.compute_grid(labels, confidence, self.roles, min_confidence)

    def get_projection(self, size: tuple[int, ...]) -> GroundProjection | None:
        """Return the projection for frames of `size`, or None without a mount."""
        return self._get_cached(GroundProjection, self.lens, self.mount, size) if self.mount else None

    def _get_cached(self, constructor: Callable[..., Any], *arguments: Any) -> Any:
        """Return `constructor(*arguments)`, which is reused until the arguments change."""
        key = constructor.__name__
        if key not in self._cache or self._cache[key][0] != arguments:
            try:
                self._cache[key] = arguments, constructor(*arguments)
            except ValueError as error:
                raise self._error_type(str(error)) from None
        return self._cache[key][1]

    def _check_roles(self, roles: Sequence[str], subject: str) -> None:
        if not any(role in self.roles for role in roles):
            raise self._error_type(
                f"{subject} needs a class with the role {' or '.join(map(repr, roles))}, but the model has none "
                f"among {', '.join(self.class_names)}. Set the role column of classes.csv before training."
            )

    def _get_arrays(self, result: Any) -> tuple[np.ndarray, np.ndarray]:
        labels, confidence = np.asarray(result.labels), np.ascontiguousarray(result.confidence, np.float32)
        if labels.ndim != 2 or labels.shape != confidence.shape or not labels.size:
            raise self._error_type(
                f"`result` has labels of shape {labels.shape} and confidence of shape {confidence.shape}, but both "
                "must be (H, W)."
            )
        if labels.max() >= len(self.roles):
            raise self._error_type(
                f"`result` has the label {labels.max()}, but the model has {len(self.roles)} classes."
            )
        return np.ascontiguousarray(labels, np.uint8), confidence

    def _measure_cover(self, labels: np.ndarray, projection: GroundProjection | None) -> dict[str, Any]:
        def index_by_name(values: np.ndarray) -> dict[str, float]:
            return {name: round(float(values[index]), 6) for index, name in enumerate(self.class_names)}

        class_count, areas = len(self.roles), None
        if projection:
            areas = index_by_name(
                self._get_cached(GroundAreaTable, projection).compute_areas(labels, class_count)
            )
        return {"cover": index_by_name(count_labels(labels, class_count) / labels.size), "cover_area": areas}

    def _measure_obstacles(
        self, labels: np.ndarray, projection: GroundProjection | None
    ) -> list[dict[str, Any]]:
        obstacles = []
        for region in find_obstacles(labels, self.roles, projection):
            x, y = (None, None) if region.position is None else region.position.round(3).tolist()
            obstacles.append(
                {"class": self.class_names[region.class_index], "box": list(region.box), "x": x, "y": y}
            )
        return obstacles

    def _measure_rows(
        self, labels: np.ndarray, confidence: np.ndarray, projection: GroundProjection | None, is_blind: bool
    ) -> dict[str, Any] | None:
        rows = None if is_blind else find_crop_rows(compute_plant_probability(labels, confidence, self.roles))
        if rows is None:
            self._row_tracker.follow_row(None, 0)
            return None
        fits = projection.fit_ground_lines(rows.lines) if projection else [None] * len(rows.lines)
        distances = np.abs(rows.lines[:, 0, 0] - labels.shape[1] / 2)
        if any(fits):
            distances = np.array([abs(fit.offset) if fit else np.inf for fit in fits])
        index = self._row_tracker.follow_row(rows, int(distances.argmin())) or 0
        fit, neighbors = fits[index], fits[max(index - 1, 0) : index] + fits[index + 1 : index + 2]
        spacings = [fit.compute_distance(neighbor.point) for neighbor in neighbors if fit and neighbor]
        return {
            "lines": rows.lines.astype(float).round(2).tolist(),
            "confidence": round(float(rows.confidence), 3),
            "followed": index,
            **_describe_line(fit),
            "spacing": round(sum(spacings) / len(spacings), 3) if spacings else None,
        }

    def _measure_edge(
        self, labels: np.ndarray, confidence: np.ndarray, projection: GroundProjection | None
    ) -> dict[str, Any] | None:
        if (edge := find_crop_edge(labels, confidence, self.roles)) is None:
            return None
        line, fit = edge.line, None
        if projection:
            fit = projection.fit_ground_lines(line[None])[0]
            line = line if (line[0] - line[-1]) @ projection.downward_step >= 0 else line[::-1]
        return {
            "line": line.round(2).tolist(),
            "confidence": round(edge.confidence, 3),
            **_describe_line(fit),
        }


def compute_plant_probability(
    labels: np.ndarray, confidence: np.ndarray, roles: Sequence[str | None]
) -> np.ndarray:
    """Return the confidence where the label has the role `crop`, and one minus the confidence elsewhere."""
    is_other = np.ones(256, np.float32)
    is_other[: len(roles)] = [role != "crop" for role in roles]
    return cv2.absdiff(cv2.LUT(labels, is_other), confidence)


def _describe_line(fit: GroundLine | None) -> dict[str, float | None]:
    if fit is None:
        return {"offset": None, "heading": None}
    return {"offset": round(fit.offset, 3), "heading": round(fit.heading, 2)}
