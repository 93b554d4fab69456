"""Temporal smoothing, which `Stream` and the runner share."""

import tracemalloc

import cv2
import numpy as np
import pytest

from agriseg_tf.runtime.temporal_filter import TemporalFilter

GRID_STRIDE = 4


def create_texture(seed):
    noise = np.random.default_rng(seed).normal(size=(160, 400, 3)).astype(np.float32)
    return np.clip(128 + 400 * cv2.GaussianBlur(noise, (0, 0), 3), 0, 255).astype(np.uint8)


TEXTURE = create_texture(0)
STRIPE_LABELS = np.tile(np.arange(400 // GRID_STRIDE) // 8 % 2, (160 // GRID_STRIDE, 1))


def render_frame(index, margin=2.0, noise=0.0):
    """Return a frame of a camera that pans one node per frame, with its ground truth and costs."""
    ground_truth = STRIPE_LABELS[:, index : index + 64]
    costs = np.where(ground_truth[..., None] == np.arange(3), 0, [margin, margin, 12.0])
    costs += np.random.default_rng(index).normal(0, noise, costs.shape)
    return (
        TEXTURE[:, GRID_STRIDE * index : GRID_STRIDE * (index + 64)].copy(),
        ground_truth,
        costs.astype(np.float32),
    )


def create_filter_with_history(margin=2.0, third_role="living"):
    temporal_filter = TemporalFilter(["drivable", "crop", third_role])
    for index in range(8):
        frame, _, costs = render_frame(index, margin)
        temporal_filter.blend_unary(frame, costs, index / 15)
    return temporal_filter


def test_history_follows_the_motion_and_reduces_noise():
    temporal_filter = TemporalFilter(["drivable", "crop", "living"])
    for index in range(12):
        frame, ground_truth, costs = render_frame(index, noise=1.2)
        original_costs = costs.copy()
        blended = temporal_filter.blend_unary(frame, costs)
        np.testing.assert_array_equal(costs, original_costs)
    assert (
        np.mean(blended.argmin(-1) != ground_truth) < 0.04 < 0.1 < np.mean(costs.argmin(-1) != ground_truth)
    )


@pytest.mark.parametrize(
    "discontinuity", ["scene cut", "gap", "time reversal", "new size", "black", "reset", None]
)
def test_discontinuity_leaves_the_costs_unchanged(discontinuity):
    temporal_filter, (frame, _, costs) = create_filter_with_history(), render_frame(8, noise=1)
    frames = {
        "scene cut": create_texture(1)[:, :256].copy(),
        "new size": cv2.resize(frame, None, fx=2, fy=2),
        "black": 0 * frame,
    }
    if discontinuity == "reset":
        temporal_filter.reset()
    time = {"gap": 2, "time reversal": 0}.get(discontinuity, 8 / 15)
    blended = temporal_filter.blend_unary(frames.get(discontinuity, frame), costs, time)
    assert np.array_equal(blended, costs) == bool(discontinuity)


def test_object_that_changes_the_image_is_labeled_immediately():
    temporal_filter, (frame, _, costs) = create_filter_with_history(margin=20), render_frame(8)
    frame[40:120, 100:140], costs[10:30, 25:35] = (230, 20, 20), (1, 0, 9)
    assert np.all(temporal_filter.blend_unary(frame, costs)[11:29, 26:34].argmin(-1) == 1)


@pytest.mark.parametrize("role", ["living", "obstacle", None])
def test_only_a_living_class_with_a_small_margin_is_labeled_by_its_second_frame(role):
    temporal_filter = create_filter_with_history(20, role)
    for index in (8, 9):
        frame, _, costs = render_frame(index)
        costs[10:30, 25:35] = 0.3, 0.3, 0
        blended = temporal_filter.blend_unary(frame, costs)
    assert np.all(blended[10:30, 25:33].argmin(-1) == 2) == (role == "living")


def test_memory_use_is_constant():
    temporal_filter, (frame, _, costs), allocated = create_filter_with_history(), render_frame(8), []
    tracemalloc.start()
    try:
        for _ in range(40):
            temporal_filter.blend_unary(frame, costs)
            allocated.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert allocated[-1] - allocated[9] < costs.nbytes
