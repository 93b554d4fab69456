"""Detecting the inner corners of a chessboard."""

import cv2
import numpy as np

# Detection on a larger image is slower and no more reliable. The corners are refined at full size.
_MAX_DETECTION_LENGTH = 1280


def find_corners(image: np.ndarray, board: tuple[int, int]) -> np.ndarray | None:
    """Locate the inner corners with subpixel accuracy.

    Args:
        image: uint8 RGB.
        board: The number of inner corners, as (columns, rows).

    Returns:
        (x, y) coordinates of shape (rows, columns, 2), or None unless all corners were found.
    """
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    scale = min(1, _MAX_DETECTION_LENGTH / max(gray.shape))
    downscaled = cv2.resize(gray, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    is_found, corners = cv2.findChessboardCornersSB(downscaled, board, flags=cv2.CALIB_CB_EXHAUSTIVE)
    if not is_found:
        flags = cv2.CALIB_CB_ADAPTIVE_THRESH | cv2.CALIB_CB_NORMALIZE_IMAGE | cv2.CALIB_CB_FAST_CHECK
        is_found, corners = cv2.findChessboardCorners(downscaled, board, flags=flags)
    if not is_found:
        return None
    grid = ((corners.reshape(board[1], board[0], 2) + 0.5) / scale - 0.5).astype(np.float32)
    # The search window must not include a neighboring corner.
    spacing = min(np.linalg.norm(np.diff(grid, axis=axis), axis=-1).min() for axis in (0, 1))
    radius = int(np.clip(0.4 * spacing, 2, 8 / scale))
    criteria = (cv2.TERM_CRITERIA_EPS | cv2.TERM_CRITERIA_MAX_ITER, 30, 0.01)
    refined = cv2.cornerSubPix(gray, grid.reshape(-1, 1, 2), (radius, radius), (-1, -1), criteria)
    return refined.reshape(grid.shape).astype(float)


def compute_line_deviation(corners: np.ndarray) -> float:
    """Return the RMS distance of `corners`, shape (..., rows, columns, 2), from lines fitted to rows and columns."""
    squared_residuals = [
        np.linalg.svd(lines - lines.mean(axis=-2, keepdims=True), compute_uv=False)[..., 1] ** 2
        for lines in (corners, corners.swapaxes(-2, -3))
    ]
    return float(np.sqrt(sum(residuals.sum() for residuals in squared_residuals) / corners.size))
