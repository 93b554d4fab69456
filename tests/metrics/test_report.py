import json

import numpy as np
import pytest

from agriseg_tf import plot
from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.metrics import ModelComparison, Report, ScoringInput
from agriseg_tf.metrics.bootstrap import compute_iou_intervals

CLASSES = ClassSet.from_names(["<b>x</b>", r"$\a$", "absent"])


def make_square_labels(shift=0):
    labels = np.zeros((200, 200), np.uint8)
    labels[50:100, 50 + shift : 100 + shift] = 1
    return labels


def test_scores_match_manual_values_with_void_and_an_absent_class():
    mask, labels = np.array([[0, 0, 0, 1, 1, VOID]], np.uint8), np.array([[0, 0, 1, 1, 2, 0]])
    report = Report(CLASSES, [(mask, labels)])
    assert report.confusion.tolist() == [[2, 1, 0], [0, 1, 1], [0, 0, 0]]
    assert report.pixel_accuracy == pytest.approx(3 / 5)
    assert report.mean_iou == pytest.approx((2 / 3 + 1 / 3) / 2)
    assert report.mean_precision == pytest.approx((1 + 1 / 2) / 2)
    assert report.mean_recall == pytest.approx((2 / 3 + 1 / 2) / 2)
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["classes"]["absent"]["iou"] is None
    assert str(report).splitlines()[3].split()[:2] == ["absent", "–"]


def test_boundaries_match_only_within_the_tolerance():
    near, far = (
        Report(CLASSES, [(make_square_labels(), make_square_labels(shift))]).boundary_f for shift in (1, 10)
    )
    assert near == 1 and 0.35 < far < 0.5


def test_only_small_and_wrong_regions_are_false_specks():
    mask, labels = make_square_labels(), make_square_labels()
    labels[5:7, 5:7] = 1
    labels[150:170, 150:170] = 1
    mask[190:192, 5:7] = labels[190:192, 5:7] = 1
    mask[:9, 190:], labels[2:4, 193:195] = VOID, 1
    assert Report(CLASSES, [(mask, labels)]).false_specks == 1


def test_objects_are_counted_by_size():
    mask, labels = make_square_labels(), make_square_labels()
    mask[5:8, 5:8] = mask[20:30, 20:30] = labels[20:26, 20:30] = 1
    assert Report(CLASSES, [(mask, labels)]).objects[1].tolist() == [[1, 0], [1, 1], [1, 1]]


def test_masks_that_are_all_void_have_no_score():
    with pytest.raises(DataError, match="void"):
        Report(CLASSES, [(np.full((2, 2), VOID, np.uint8), np.zeros((2, 2), int))])


@pytest.mark.parametrize(
    "labels", [make_square_labels() + 2, make_square_labels()[1:], np.full((200, 200), VOID)]
)
def test_labels_of_wrong_shape_or_range_are_rejected(labels):
    with pytest.raises(UsageError, match="Frame 0"):
        Report(CLASSES, [(make_square_labels(), labels)])


def test_class_names_are_escaped_in_html_and_figures(tmp_path):
    report = Report(CLASSES, [(make_square_labels(), make_square_labels(3))])
    assert "&lt;b&gt;x" in report._repr_html_() and "<b>" not in report._repr_html_()
    image = np.zeros((200, 200, 3), np.uint8)
    # As mathematics the second name is an unknown symbol, so drawing it would raise.
    for figure in (
        plot.confusion(report, "precision"),
        plot.overlays([image], [make_square_labels()], CLASSES, [make_square_labels()]),
    ):
        assert figure._repr_png_().startswith(b"\x89PNG")


def test_confusion_figures_normalise_rows_for_recall_and_columns_for_precision():
    report = Report(CLASSES, [(make_square_labels(), make_square_labels(20))])
    for normalize, axis in (("recall", 1), ("precision", 0)):
        plotted = plot.confusion(report, normalize).axes[0].images[0].get_array()
        np.testing.assert_allclose(plotted[:2, :2].sum(axis), 100)


def make_strip_frame(found_count, recording=None):
    """Make a frame with 100 pixels of each of two classes, in which `found_count` of the second are predicted."""
    mask = np.repeat([[0, 1]], 100, 1).astype(np.uint8)
    labels = mask.copy()
    labels[:, 100 + found_count :] = 0
    return ScoringInput(mask, labels, recording=recording)


def test_false_positive_and_missed_objects_are_counted_and_located():
    mask, labels = make_square_labels(), make_square_labels()
    mask[10:20, 10:30] = labels[150:180, 160:190] = labels[120:123, 5:8] = 1
    report = Report(CLASSES, [(mask, labels)])
    frame = report.by_frame[0]
    assert report.made_up[1].tolist() == [1, 0, 1] and (frame.missed, frame.false_positives) == (
        {1: 1},
        {1: 2},
    )
    assert frame.largest_missed[1] == (200 / 200**2, (10, 10, 20, 30), 0)
    assert frame.largest_false_positives[1].box == (150, 160, 180, 190)


def test_scores_by_recording_and_intervals_account_for_correlated_frames():
    frames = [
        make_strip_frame(found_count, name)
        for name, found_count in (("a", 1), ("b", 55), (None, 80))
        for _ in range(8)
    ]
    scores = Report(CLASSES, frames).to_dict()
    crop = {
        name: recording_scores["classes"][r"$\a$"]["iou"]
        for name, recording_scores in scores["by_recording"].items()
    }
    assert crop == pytest.approx({"a": 0.01, "b": 0.55, "(unknown)": 0.8})
    assert scores["by_frame"][8]["iou"] == pytest.approx({"<b>x</b>": 100 / 145, r"$\a$": 0.55})
    # Three recordings are far less evidence than 24 frames.
    independent_report = Report(CLASSES, [frames[n % 3 * 8]._replace(recording=None) for n in range(24)])
    assert np.ptp(scores["mean_iou_interval"]) > 1.5 * np.ptp(independent_report.mean_iou_interval)
    assert independent_report.by_recording == {}


def test_small_split_has_a_wide_interval():
    few, many = (Report(CLASSES, [make_strip_frame(100)] * count).iou_intervals[1] for count in (2, 200))
    assert few[0] < 0.6 and many[0] > 0.98 and few[1] == many[1] == 1


def test_interval_coverage_is_at_least_ninety_percent():
    rng, is_covered = np.random.default_rng(0), []
    for _ in range(200):
        true = rng.integers(10, 1000, 30)
        true_positives = rng.binomial(true, rng.beta(3, 1, 30))
        low, high = compute_iou_intervals(
            np.stack([true_positives, true, true_positives], 1)[..., None], [None] * 30
        )[0]
        is_covered.append(low <= 0.75 <= high)
    assert 0.9 <= np.mean(is_covered) < 1


@pytest.mark.parametrize(
    ("gains", "verdict"),
    [
        ([1] * 12, "better"),
        ([-1] * 12, "worse"),
        ([0] * 12, "within noise"),
        ([20, 15, 9, -20, -14, 3, -8, -9, 12, 5, -15, 8], "within noise"),
        ([20] * 3, "within noise"),
    ],
)
def test_change_is_significant_only_if_many_frames_agree(gains, verdict):
    baseline_counts = np.random.default_rng(0).integers(25, 75, len(gains))
    reports = (
        Report(CLASSES, map(make_strip_frame, found_count))
        for found_count in (baseline_counts + gains, baseline_counts)
    )
    against = ModelComparison(*reports, "old").to_dict()
    crop = against["classes"][r"$\a$"]
    assert (
        against["verdict"] == crop["verdict"] == verdict and against["classes"]["absent"]["verdict"] is None
    )
    assert crop["change"] == pytest.approx(np.mean(gains) / 100)
    assert np.sign([frame["change"] for frame in against["by_frame"]]).tolist() == np.sign(gains).tolist()


def test_sparse_mask_counts_pixels_but_has_no_objects_and_is_no_suspect():
    sparse_mask = np.full((200, 200), VOID, np.uint8)
    sparse_mask[60:65, 60:65], sparse_mask[150:155, 150:155] = 1, 1
    report = Report(
        CLASSES,
        [
            ScoringInput(sparse_mask, make_square_labels(), is_sparse=True),
            (make_square_labels(), make_square_labels(1)),
        ],
    )
    assert report.by_frame[0].pixel_accuracy == 0.5 and report.objects[1].sum(0).tolist() == [1, 1]
    assert not report.suspects and [frame.name for frame in report.get_worst_frames()] == ["1", "0"]


def test_control_characters_in_a_name_do_not_reach_the_terminal():
    report = Report(CLASSES, [make_strip_frame(1, "a\x1b[2J"), make_strip_frame(2, "b")])
    assert "a?[2J" in str(report)
