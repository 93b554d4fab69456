"""Fitting fisheye intrinsics to chessboard corners.

`cv2.fisheye.calibrate` takes undamped steps from a crude initialization, and can diverge. This module fits the same
model with SciPy's trust-region least squares, from the best of several initializations.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np

# The parameter vector is fx, fy, cx, cy and k1 to k4, followed by each image's rotation and translation.
_INTRINSIC_COUNT, _POSE_LENGTH = 8, 6
# The residual in pixels per unit of each intrinsic. It regularizes the distortion where there are no corners.
_REGULARIZATION_WEIGHTS = np.array([0, 0, 0, 0, 1, 3, 30, 100])
_INITIAL_DIAGONAL_DEGREES = 50, 80, 110, 140, 170
_MAX_EVALUATIONS = 100


class IntrinsicsFit(NamedTuple):
    """The result of `fit_intrinsics`.

    Attributes:
        intrinsics: fx, fy, cx, cy, k1, k2, k3 and k4.
        image_errors: Each image's RMS reprojection error, in pixels.
        focal_uncertainty: The standard error of fx, relative to fx.
    """

    intrinsics: np.ndarray
    image_errors: np.ndarray
    focal_uncertainty: float


def fit_intrinsics(corners: np.ndarray, image_size: tuple[int, int]) -> IntrinsicsFit:
    """Minimize the reprojection error of `corners`, shape (images, rows, columns, 2), in images of (height, width)."""
    # This import takes longer than sampling a short video, so `frames` must not pay for it.
    from scipy import optimize, sparse

    image_count, row_count, column_count, _ = corners.shape
    board_points = np.array([[(x, y, 0.0) for y in range(row_count) for x in range(column_count)]])
    observed = corners.reshape(image_count, 1, -1, 2)

    def compute_residuals(parameters: np.ndarray) -> np.ndarray:
        projected = np.array([points for points, _ in _project_board(parameters, board_points)])
        penalties = _REGULARIZATION_WEIGHTS * parameters[:_INTRINSIC_COUNT]
        return np.nan_to_num(np.r_[projected.ravel() - observed.ravel(), penalties], nan=1e9)

    def compute_jacobian(parameters: np.ndarray) -> sparse.csr_array:
        # OpenCV's columns are the intrinsics, the pose, and then skew.
        blocks = [jacobian for _, jacobian in _project_board(parameters, board_points)]
        pose_blocks = sparse.block_diag(
            [
                sparse.coo_array(block[:, _INTRINSIC_COUNT : _INTRINSIC_COUNT + _POSE_LENGTH])
                for block in blocks
            ]
        )
        return sparse.block_array(
            [
                [np.vstack(blocks)[:, :_INTRINSIC_COUNT], pose_blocks],
                [np.diag(_REGULARIZATION_WEIGHTS), None],
            ],
            format="csr",
        )

    initializations = [
        _initialize_parameters(board_points, observed, image_size, math.radians(degrees))
        for degrees in _INITIAL_DIAGONAL_DEGREES
    ]
    initial = min(
        initializations, key=lambda parameters: float(np.linalg.norm(compute_residuals(parameters)))
    )
    # At the inner solver's default tolerances, the steps stall because focal length and k1 are strongly correlated.
    tolerances = {"atol": 1e-10, "btol": 1e-10, "regularize": False}
    fit = optimize.least_squares(
        compute_residuals,
        initial,
        compute_jacobian,
        x_scale="jac",
        max_nfev=_MAX_EVALUATIONS,
        tr_options=tolerances,
    )
    normal_matrix = (fit.jac.T @ fit.jac).toarray()
    # No detector is more accurate than about 0.1 pixels, however well a few images agree.
    noise_variance = max(2 * fit.cost / observed.size, 0.01)
    inverse = np.linalg.inv(normal_matrix + 1e-12 * np.diag(normal_matrix.diagonal()))
    focal_uncertainty = math.sqrt(noise_variance * abs(inverse[0, 0])) / abs(fit.x[0])
    image_errors = np.sqrt(2 * np.mean(fit.fun[:-_INTRINSIC_COUNT].reshape(image_count, -1) ** 2, axis=1))
    return IntrinsicsFit(fit.x[:_INTRINSIC_COUNT], image_errors, focal_uncertainty)


def _project_board(parameters: np.ndarray, board_points: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the projected corners and their Jacobian for each image."""
    fx, fy, cx, cy = parameters[:4]
    matrix, distortion = np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]), parameters[4:_INTRINSIC_COUNT]
    return [
        cv2.fisheye.projectPoints(board_points, rotation, translation, matrix, distortion)
        for rotation, translation in parameters[_INTRINSIC_COUNT:].reshape(-1, 2, 3, 1)
    ]


def _initialize_parameters(
    board_points: np.ndarray, observed: np.ndarray, image_size: tuple[int, int], diagonal_radians: float
) -> np.ndarray:
    """Return an equidistant fisheye with that diagonal field of view, and the board poses that it implies."""
    focal, center = math.hypot(*image_size) / diagonal_radians, (np.array(image_size[::-1]) - 1) / 2
    parameters = [np.array([focal, focal, *center, 0, 0, 0, 0])]
    for points in observed:
        offsets = (points - center) / focal
        angles = np.linalg.norm(offsets, axis=-1, keepdims=True).clip(1e-9)
        pinhole_points = offsets * np.tan(angles) / angles
        _, rotation, translation = cv2.solvePnP(board_points[0], pinhole_points[0], np.eye(3), None)
        parameters += [rotation.ravel(), translation.ravel()]
    return np.concatenate(parameters)
