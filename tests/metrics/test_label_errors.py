import re

import cv2
import numpy as np
import pytest

from agriseg_tf.classes import VOID
from agriseg_tf.metrics import Report, ScoringInput
from tests.helpers.field_labels import FIELD_CLASSES, make_field_labels


def simulate_prediction(mask):
    """Displace every boundary by a pixel, as a model would."""
    return cv2.dilate(mask, np.ones((3, 3), np.uint8))


def remove_object(mask):
    return np.where(np.logical_and.outer(np.arange(96) > 50, np.arange(128) > 80), 0, mask)


def make_straight_edge(column):
    return np.tile(np.arange(128) >= column, (96, 1)).astype(np.uint8)


def build_report(frames):
    return Report(FIELD_CLASSES, frames)


@pytest.fixture
def ground_truth():
    mask = np.zeros((96, 128), np.uint8)
    mask[10:40, 14:50] = mask[55:70, 20:40] = mask[60:80, 90:110] = 1
    mask[15:35, 70:95] = 2
    return mask


@pytest.fixture
def correct_frames():
    return [(mask, simulate_prediction(mask)) for mask in map(make_field_labels, range(12))]


@pytest.mark.parametrize(
    ("corrupt", "kind", "reason"),
    [
        (np.zeros_like, "blank", "only soil"),
        (lambda mask: np.full_like(mask, VOID), "blank", "every pixel is void"),
        (np.fliplr, "flipped", "flipped horizontally"),
        (np.flipud, "flipped", "flipped vertically"),
        (np.flip, "flipped", "180°"),
        (lambda mask: np.roll(mask, 8, 1), "shifted", "[789] pixels too far right"),
        (
            lambda mask: np.roll(mask, (-4, -8), (0, 1)),
            "shifted",
            "[345] pixels too high and [789] pixels too far left",
        ),
        (np.array([0, 2, 1], np.uint8).take, "swapped", "crop and weed swapped"),
        (np.array([0, 2, 0], np.uint8).take, "wrong_class", "mask's weed"),
        (remove_object, "left_out", "crop on 5.* where the mask has soil"),
    ],
)
def test_corrupted_mask_is_the_only_suspect_and_has_its_cause(
    correct_frames, ground_truth, corrupt, kind, reason
):
    report = build_report([*correct_frames, (corrupt(ground_truth), simulate_prediction(ground_truth))])
    *correct, corrupted = report.to_dict()["by_frame"]
    assert [frame.name for frame in report.suspects] == [corrupted["name"]]
    assert corrupted["cause"] == kind and re.search(reason, corrupted["reason"])
    assert max(frame["suspicion"] for frame in correct) < 0.5 <= corrupted["suspicion"] <= 1
    assert (corrupted["repair"] is not None) == (kind in ("flipped", "shifted", "swapped"))
    assert report.weak_model_warning is None


@pytest.mark.parametrize(
    ("corrupt", "expected"),
    [
        (np.fliplr, {"action": "flip_horizontal"}),
        (np.flipud, {"action": "flip_vertical"}),
        (np.flip, {"action": "rotate_180"}),
        (np.rot90, {"action": "rotate_clockwise"}),
        (lambda mask: np.rot90(mask, -1), {"action": "rotate_counterclockwise"}),
        (np.transpose, {"action": "transpose"}),
        (np.array([0, 2, 1], np.uint8).take, {"action": "swap", "first": "crop", "second": "weed"}),
        (lambda mask: np.roll(mask, (-23, 31), (0, 1)), {"action": "shift", "dy": 23, "dx": -31}),
    ],
)
def test_repair_is_the_exact_inverse_of_the_corruption(corrupt, expected):
    labels = np.pad(make_field_labels(0, (500, 500)), 40)
    assert build_report([(corrupt(labels), labels)]).suspects[0].cause.repair == expected


def test_nearly_square_mask_is_never_given_a_quarter_turn():
    labels = make_field_labels(0, (501, 501))
    (frame,) = build_report([(np.rot90(labels)[:500], labels[:500])]).to_dict()["by_frame"]
    assert frame["repair"] is None


def test_swap_is_preferred_to_a_flip_that_fits_slightly_better():
    mask, labels = make_straight_edge(60), 1 - make_straight_edge(66)
    assert np.mean(np.fliplr(mask) == labels) > np.mean(1 - mask == labels)
    assert build_report([(mask, labels)]).suspects[0].cause.kind == "swapped"


def test_straight_edge_is_shifted_only_if_it_exceeds_the_models_boundary_error():
    frames = [
        (make_straight_edge(60), make_straight_edge(60 + offset)) for offset in (2, -3, 4, -2, 3, 3, -4, 16)
    ]
    (suspect,) = build_report(frames).suspects
    assert (suspect.name, suspect.cause.repair["dx"]) == ("7", 16)


def test_error_that_the_model_makes_in_every_frame_is_not_a_label_error():
    assert not build_report([(mask, mask % 2) for mask in map(make_field_labels, range(12))]).suspects


def test_recording_on_which_the_model_fails_has_no_suspects(correct_frames):
    failed_frames = [(mask, np.where(mask == 0, 1, mask)) for mask in map(make_field_labels, range(20, 24))]
    assert not build_report(correct_frames + failed_frames).suspects


def test_constant_prediction_has_no_suspects_and_is_reported_as_too_weak():
    report = build_report([(make_field_labels(seed), np.ones((96, 128), np.uint8)) for seed in range(12)])
    assert not report.suspects
    assert "too weak to judge these masks: its prediction fits 12 of 12" in str(report)


def test_weak_model_flags_only_masks_that_a_repair_makes_fit(correct_frames, ground_truth):
    unrelated_frames = [(make_field_labels(seed), make_field_labels(seed + 100)) for seed in range(20, 30)]
    corrupted_frames = [(corrupt(ground_truth), ground_truth) for corrupt in (np.fliplr, np.zeros_like)]
    report = build_report(corrupted_frames + correct_frames + unrelated_frames)
    assert [frame.name for frame in report.suspects] == ["0"]
    assert max(frame.suspicion for frame in report.by_frame[1:]) < 0.5
    assert "10 of 23 frames" in report.to_dict()["weak_model_warning"]


def test_low_confidence_error_is_not_a_label_error(correct_frames, ground_truth):
    frames = (
        ScoringInput(remove_object(ground_truth), ground_truth, np.full((5, 7, 3), probability))
        for probability in (0.001, 0.2)
    )
    confident, uncertain = build_report([*frames, *correct_frames]).by_frame[:2]
    assert confident.cause and not uncertain.cause


def test_probabilities_are_read_at_the_error_location(correct_frames, ground_truth):
    scores = np.full((2, 4, 3), 0.3)
    scores[1, 2:, 0] = 0
    frame = ScoringInput(remove_object(ground_truth), ground_truth, scores)
    assert build_report([frame, *correct_frames]).by_frame[0].cause


def test_swap_of_small_classes_is_detected(correct_frames):
    labels = np.zeros((96, 128), np.uint8)
    labels[10:40, 20:22], labels[50:80, 60:62] = 1, 2
    report = build_report([(np.array([0, 2, 1], np.uint8)[labels], labels), *correct_frames])
    assert [frame.cause.kind for frame in report.suspects] == ["swapped"]


def test_similar_label_errors_do_not_mask_each_other(correct_frames):
    blank_frames = [(np.zeros_like(labels), labels) for labels in map(make_field_labels, range(20, 26))]
    assert len(build_report(correct_frames * 4 + blank_frames).suspects) == 6


@pytest.mark.parametrize("size", [(1, 1), (1, 9000), (3, 2)])
def test_extreme_frame_shapes_are_supported(size):
    mask = np.random.default_rng(0).integers(3, size=size, dtype=np.uint8)
    assert build_report([(mask, mask)]).by_frame[0].suspicion == 0
