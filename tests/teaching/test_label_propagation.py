from dataclasses import replace

import cv2
import numpy as np
import pytest

from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.data import Dataset, Frame
from agriseg_tf.pipeline.transforms import TEACHER
from agriseg_tf.teaching.label_propagation import filled_in
from agriseg_tf.teaching.linear_probe import sample_training_pixels

CLASSES = ClassSet.from_names(["soil", "crop", "absent"])
GROUND_TRUTH = np.broadcast_to(np.arange(64) >= 27, (48, 64)).astype(np.uint8)


def compute_color_features(frame):
    return cv2.resize(frame.image(), (16, 12), interpolation=cv2.INTER_AREA).astype(np.float32)


def create_dataset(*masks):
    rng, colors = np.random.default_rng(0), np.array([[120, 80, 50], [60, 150, 40]])
    images = [np.uint8(colors[GROUND_TRUTH] + rng.integers(4, size=(48, 64, 3))) for _ in masks]
    return Dataset.from_arrays(CLASSES, train=(images, masks))


def create_point_mask(*points):
    mask = np.full_like(GROUND_TRUTH, VOID)
    for point in points:
        mask[point] = GROUND_TRUTH[point]
    return mask


def test_labels_propagate_across_frames_and_the_cut_finds_the_boundary(capsys):
    half_void = np.where(np.arange(48)[:, None] < 24, GROUND_TRUTH, VOID)
    data = create_dataset(create_point_mask((5, 5), (40, 60)), create_point_mask((20, 10)), half_void)
    *sparse_frames, dense_frame = data.frames("train")
    data = replace(data, splits={"train": [*map(Frame.mark_void_as_unlabelled, sparse_frames), dense_frame]})
    with_cut, without_cut = (
        filled_in(data, features=compute_color_features, cut=cut).frames("train") for cut in (True, False)
    )
    assert "2 of 3 training masks" in capsys.readouterr().err
    for frame in with_cut[:2]:
        np.testing.assert_array_equal(frame.mask(), GROUND_TRUTH)
        assert frame.coverage == "dense" and frame.pixel_counts[1] == GROUND_TRUTH.sum()
        scores = frame.targets[TEACHER].read()
        assert scores.shape == (12, 16, 3) and scores.all()
    assert 0.9 < np.mean(without_cut[1].mask() == GROUND_TRUTH) < 1
    assert with_cut[2] is dense_frame
    assert (
        filled_in(data, features=compute_color_features).frames("train")[0].mask_key == with_cut[0].mask_key
    )


def test_void_without_a_record_is_filled_only_on_request():
    data = create_dataset(create_point_mask((5, 5), (40, 60)))
    assert filled_in(data, features=pytest.fail) is data
    [frame] = filled_in(data, fill_void=True, features=compute_color_features).frames("train")
    np.testing.assert_array_equal(frame.mask(), GROUND_TRUTH)


@pytest.mark.parametrize("cut", [True, False])
def test_labels_override_the_guide_and_void_remains_where_declared_or_unscored(cut):
    mask = create_point_mask((5, 50))
    data, unlabelled = create_dataset(mask), (np.arange(48)[:, None] < 40) & (mask == VOID)
    data = data.map_training_frames(lambda frame: replace(frame, read_unlabelled=lambda: unlabelled))
    scores = np.zeros((6, 8, 3), np.float16)
    scores[:, 1:, 0] = 1
    expected = np.zeros_like(GROUND_TRUTH)
    expected[40:], expected[:, :8], expected[5, 50] = VOID, VOID, 1
    np.testing.assert_array_equal(
        filled_in(data, lambda frame: scores, cut=cut).frames("train")[0].mask(), expected
    )


def test_painted_region_does_not_outweigh_single_points():
    points = [(y, x) for y in range(0, 20, 2) for x in (3, 9)]
    mask = create_point_mask(*points)
    mask[30:40, :10] = 0
    selected = set(map(tuple, sample_training_pixels(mask, VOID).tolist()))
    assert set(points) < selected and len(selected) < len(points) + 10
    assert sample_training_pixels(create_point_mask(), VOID).shape == (0, 2)


@pytest.mark.parametrize("mask", [GROUND_TRUTH, create_point_mask((5, 5), (9, 9))])
def test_dense_masks_and_points_of_one_class_are_unchanged(mask):
    [frame] = filled_in(create_dataset(mask), fill_void=True, features=pytest.fail).frames("train")
    np.testing.assert_array_equal(frame.mask(), mask)


def test_sparse_fallback_val_returns_to_train():
    data = create_dataset(create_point_mask((5, 5)), create_point_mask((40, 60)))
    first, second = map(Frame.mark_void_as_unlabelled, data.frames("train"))
    data = replace(data, splits={"train": [first], "val": [second]})
    assert filled_in(data, features=compute_color_features) is data
    filled = filled_in(replace(data, has_fallback_val=True), features=compute_color_features)
    assert list(filled.splits) == ["train"]
    assert [frame.coverage for frame in filled.frames("train")] == ["dense"] * 2
