"""Trace the regions of a binary mask as polygons without holes."""

import cv2
import numpy as np


def trace_polygons(is_foreground: np.ndarray, tolerance: float = 0) -> list[np.ndarray]:
    """Return one polygon for each 8-connected region. A zero-width cut joins each hole to the outline.

    Vertices lie a quarter of a pixel inside the region. The polygon then covers the same pixels whether it is filled
    by pixel centres, as in COCO, or its vertices are truncated and its outline is included, as in Ultralytics.

    Args:
        is_foreground: A bool array of shape (H, W).
        tolerance: The distance in pixels by which simplification may move an outline. With 0 it is exact.

    Returns:
        Float arrays of (x, y) vertices, in pixels from the image's top left corner.
    """
    left, top, width, height = cv2.boundingRect(is_foreground.view(np.uint8))
    if not width:
        return []
    crop = is_foreground.view(np.uint8)[top : top + height, left : left + width]
    upsampled = cv2.resize(crop, (2 * width, 2 * height), interpolation=cv2.INTER_NEAREST)
    contours, hierarchy = cv2.findContours(upsampled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    parents = hierarchy[0, :, 3].tolist()
    # A cut runs upwards from a hole, so it ends on the outline or on a hole that starts higher.
    holes = sorted(
        ((contour[:, 0], parent) for contour, parent in zip(contours, parents, strict=True) if parent >= 0),
        key=lambda pair: pair[0][:, 1].min(),
    )
    outlines = {index: contours[index][:, 0] for index, parent in enumerate(parents) if parent < 0}
    for hole, parent in holes:
        outlines[parent] = _join_hole(outlines[parent], hole, upsampled)
    polygons = []
    for outline in outlines.values():
        vertices = cv2.approxPolyDP(outline, 2 * tolerance, closed=True)[:, 0] if tolerance else outline
        if len(vertices) >= 3:
            polygons.append(vertices / 2 + (left + 0.25, top + 0.25))
    return polygons


def _join_hole(outline: np.ndarray, hole: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Insert `hole` into `outline` by a vertical cut from the hole's top, which crosses only foreground `pixels`."""
    start = int(hole[:, 1].argmin())
    x, y = hole[start].tolist()
    background_rows = np.flatnonzero(pixels[:y, x] == 0)
    cut_end = np.array([[x, background_rows[-1] + 1 if len(background_rows) else 0]], outline.dtype)
    # Find an edge that contains the end of the cut.
    to_start = outline - cut_end
    to_end = np.concatenate([to_start[1:], to_start[:1]])
    is_between = (to_start[:, 0] * to_end[:, 0] <= 0) & (to_start[:, 1] * to_end[:, 1] <= 0)
    is_collinear = to_start[:, 0] * to_end[:, 1] == to_start[:, 1] * to_end[:, 0]
    position = int((is_between & is_collinear).argmax()) + 1
    return np.concatenate(
        [outline[:position], cut_end, hole[start:], hole[: start + 1], cut_end, outline[position:]]
    )
