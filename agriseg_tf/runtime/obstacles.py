"""Connected regions of the roles `living` and `obstacle`, and their positions on the ground.

A point above the ground projects beyond the point below it, so a region touches the ground where the projection of
its outline is nearest to the camera.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from .cover import count_labels
from .ground_projection import GroundProjection

OBSTACLE_ROLES = "living", "obstacle"

# Lower bounds in metres for a body (an adult in profile, or a child's shoulders) and for a head.
_MIN_BODY_WIDTH, _MIN_HEAD_WIDTH = 0.28, 0.14
# A region may be only a head if its height and the width of its top fifth have these ratios to its width.
_MAX_HEAD_ASPECT_RATIO, _MIN_HEAD_TOP_WIDTH = 1.7, 0.7
# The labels below a region are sampled over this many pixels, since its outline is uncertain.
_SUPPORT_PIXEL_COUNT = 3
_BEARING_STEP = math.radians(0.25)
# An outline point touches the ground if its range is within this many metres of the minimum at its bearing, and
# within this factor of the minima at the adjacent bearings.
_MAX_CONTACT_DEPTH, _CONTACT_TOLERANCE = 0.1, 1.1
# Limbs overhang the ground, so a living region's footprint is limited to this depth in metres.
_MAX_LIVING_DEPTH = 0.5
# An `obstacle` region is split where its base is over a vehicle's length in metres, and this factor, behind its
# nearest point. A section needs this many bearing steps, and a range of at most this many camera heights.
_MAX_SECTION_DEPTH, _MIN_SECTION_RANGE_RATIO = 5.0, 1.25
_MIN_SECTION_STEPS, _MAX_SECTION_RANGE_IN_HEIGHTS = 8, 25


class ObstacleRegion(NamedTuple):
    """One connected region of one class, or a section of it.

    Attributes:
        class_index: Its label.
        box: Left, top, right and bottom, in pixels from the image's top left corner.
        position: Its ground point (x, y) nearest to the camera. None without a projection, or above the horizon.
        bearings: The direction from the camera of each outline point, in radians from the vehicle's x axis.
        ranges: The ground distance from the camera of each outline point, or infinity above the horizon.
    """

    class_index: int
    box: tuple[int, int, int, int]
    position: np.ndarray | None = None
    bearings: np.ndarray = np.empty(0)
    ranges: np.ndarray = np.empty(0)


def find_obstacles(
    labels: np.ndarray, roles: Sequence[str | None], projection: GroundProjection | None = None
) -> list[ObstacleRegion]:
    """Find every 8-connected region of each class that has one of `OBSTACLE_ROLES`.

    Args:
        labels: uint8 class indices (H, W).
        roles: The role of each class.
        projection: Locates the regions on the ground. Objects of the role `obstacle` that overlap in the image, such
            as parked vehicles, are then separated by their ranges.

    Returns:
        The regions from near to far, then those without a position from the bottom of the image to the top.
    """
    regions, outlines = [], []
    for class_index in np.flatnonzero(count_labels(labels, len(roles))).tolist():
        if roles[class_index] in OBSTACLE_ROLES:
            mask = (labels == class_index).view(np.uint8)
            contours, hierarchy = cv2.findContours(mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE)
            # A contour with a parent is a hole.
            for index in np.flatnonzero(hierarchy[0, :, 3] < 0):
                left, top, width, height = cv2.boundingRect(contours[index])
                regions.append(ObstacleRegion(class_index, (left, top, left + width, top + height)))
                outlines.append(contours[index][:, 0])
    if projection is not None and regions:
        regions = _locate_regions(regions, outlines, labels, roles, projection)
    return sorted(regions, key=lambda region: (region.ranges.min(initial=math.inf), -region.box[3]))


def compute_footprint(region: ObstacleRegion, projection: GroundProjection) -> np.ndarray:
    """Return the ground points (N, 2) along the side of a located region that faces the camera."""
    bins, minima = _compute_range_profile(region)
    padded = np.concatenate([[np.inf], minima, [np.inf]])
    limits = np.minimum(minima + _MAX_CONTACT_DEPTH, _CONTACT_TOLERANCE * np.minimum(padded[:-2], padded[2:]))
    is_contact = np.isfinite(region.ranges) & (region.ranges <= limits[bins])
    return _convert_from_polar(region.bearings[is_contact], region.ranges[is_contact], projection)


def _locate_regions(
    regions: Sequence[ObstacleRegion],
    outlines: Sequence[np.ndarray],
    labels: np.ndarray,
    roles: Sequence[str | None],
    projection: GroundProjection,
) -> list[ObstacleRegion]:
    # The lower side of each outline pixel.
    pixels = np.concatenate(outlines) + 0.5 + 0.5 * projection.downward_step
    x, y, z = projection.compute_rays(pixels).T
    all_bearings, all_slopes = np.arctan2(y, x), z / np.maximum(np.hypot(x, y), 1e-9)
    all_ranges = np.where(
        all_slopes < -1e-9, projection.camera_height / np.maximum(-all_slopes, 1e-9), np.inf
    )
    located, end = [], 0
    for region, outline in zip(regions, outlines):
        start, end = end, end + len(outline)
        bearings, slopes, ranges = all_bearings[start:end], all_slopes[start:end], all_ranges[start:end]
        nearest = int(slopes.argmin())
        # Unwrapped, for a region behind the vehicle.
        bearings = (bearings - bearings[nearest] + math.pi) % math.tau - math.pi + bearings[nearest]
        if roles[region.class_index] == "living":
            occluder_role, occluder_range = _find_occluder(outline[nearest], labels, roles, projection)
            # Above the horizon, only standing crop shows that a region is on the ground.
            if occluder_range is not None and (occluder_role == "crop" or math.isfinite(ranges[nearest])):
                ranges = np.minimum(
                    ranges,
                    max(_compute_range_bound(bearings, slopes, projection.pixel_angle), occluder_range),
                )
            ranges = np.minimum(ranges, ranges[nearest] + _MAX_LIVING_DEPTH)
        if math.isfinite(ranges[nearest]):
            position = _convert_from_polar(bearings[nearest], ranges[nearest], projection)
            region = region._replace(position=position, bearings=bearings, ranges=ranges)
            if roles[region.class_index] == "obstacle":
                located += _split_region(region, outline, projection)
                continue
        located.append(region)
    return located


def _split_region(
    region: ObstacleRegion, outline: np.ndarray, projection: GroundProjection
) -> list[ObstacleRegion]:
    """Split a located region by bearing, into sections that each start at the nearest remaining point of its base."""
    bins, minima = _compute_range_profile(region)
    if len(minima) < 2 * _MIN_SECTION_STEPS:
        return [region]
    # At a low resolution, some bins contain no outline point.
    filled_bins = np.flatnonzero(np.bincount(bins))
    remaining, sections = minima[filled_bins], np.full(len(filled_bins), -1)
    while (nearest_range := remaining.min()) <= _MAX_SECTION_RANGE_IN_HEIGHTS * projection.camera_height:
        seed = int(remaining.argmin())
        limit = max(nearest_range + _MAX_SECTION_DEPTH, _MIN_SECTION_RANGE_RATIO * nearest_range)
        stops = np.concatenate([[-1], np.flatnonzero(remaining > limit), [len(remaining)]])
        start, end = stops[stops < seed][-1] + 1, stops[stops > seed][0]
        remaining[start:end] = np.inf
        if filled_bins[end - 1] - filled_bins[start] >= _MIN_SECTION_STEPS or sections.max() < 0:
            sections[start:end] = seed
    is_assigned = sections >= 0
    if len(seeds := np.unique(sections[is_assigned])) < 2:
        return [region]
    # Every outline point joins the section of the nearest assigned bin.
    nearest_indices = (
        np.interp(bins, filled_bins[is_assigned], np.arange(is_assigned.sum())).round().astype(int)
    )
    point_sections, parts = sections[is_assigned][nearest_indices], []
    for seed in seeds:
        indices = np.flatnonzero(point_sections == seed)
        bearings, ranges = region.bearings[indices], region.ranges[indices]
        left, top, width, height = cv2.boundingRect(outline[indices])
        position = _convert_from_polar(bearings[ranges.argmin()], ranges.min(), projection)
        parts.append(
            ObstacleRegion(
                region.class_index, (left, top, left + width, top + height), position, bearings, ranges
            )
        )
    return parts


def _compute_range_profile(region: ObstacleRegion) -> tuple[np.ndarray, np.ndarray]:
    """Return each outline point's bin of `_BEARING_STEP`, and the minimum range in each bin."""
    bins = ((region.bearings - region.bearings.min()) / _BEARING_STEP).astype(int)
    minima = np.full(bins.max() + 1, np.inf)
    np.minimum.at(minima, bins, region.ranges)
    return bins, minima


def _find_occluder(
    pixel: np.ndarray, labels: np.ndarray, roles: Sequence[str | None], projection: GroundProjection
) -> tuple[str | None, float | None]:
    """Scan from a region's lowest pixel towards the camera, for what hides the region's base.

    Returns:
        The role of the pixel below the region, and the range at which drivable ground ends, which is a lower bound
        for the region's. That range is 0 if there is no such ground, and None if the region stands on it.
    """
    height, width = labels.shape
    path = pixel + 0.5 + np.arange(1, math.hypot(height, width))[:, None] * projection.downward_step
    path = path[((path >= 0) & (path < (width, height))).all(axis=1)]
    path_labels = labels[path[:, 1].astype(int), path[:, 0].astype(int)]
    is_drivable = np.array([role == "drivable" for role in roles])[path_labels]
    role = roles[path_labels[0]] if len(path) else None
    if not is_drivable.any():
        return role, 0.0
    if is_drivable[:_SUPPORT_PIXEL_COUNT].any():
        return role, None
    ground_point = projection.project_to_ground(path[is_drivable.argmax()])
    return role, float(np.nan_to_num(projection.compute_ranges(ground_point)))


def _compute_range_bound(bearings: np.ndarray, slopes: np.ndarray, pixel_angle: float) -> float:
    """Return the range at which the narrowest person has the outline's apparent width. Any other is farther."""
    # The outline passes through pixel centers, so it is one pixel smaller than the region.
    width, height = float(np.ptp(bearings)) + pixel_angle, float(np.ptp(slopes)) + pixel_angle
    top_width = np.ptp(bearings[slopes >= slopes.max() - height / 5]) + pixel_angle
    may_be_head = height <= _MAX_HEAD_ASPECT_RATIO * width and top_width >= _MIN_HEAD_TOP_WIDTH * width
    return (_MIN_HEAD_WIDTH if may_be_head else _MIN_BODY_WIDTH) / width


def _convert_from_polar(bearings: np.ndarray, ranges: np.ndarray, projection: GroundProjection) -> np.ndarray:
    return projection.camera_position + np.stack(
        [ranges * np.cos(bearings), ranges * np.sin(bearings)], axis=-1
    )
