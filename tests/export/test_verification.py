"""The criteria that an export must meet."""

from types import SimpleNamespace

import numpy as np
import pytest

from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.errors import DataError
from agriseg_tf.export.label_comparison import AgreementStats, estimate_confusion
from agriseg_tf.export.representative_data import ExportSample
from agriseg_tf.export.verification import ExportVerifier, describe_low_agreement

CLASSES = ClassSet.from_names(["soil", "crop", "Mensch"], ["drivable", "crop", "living"])
LABELS = np.zeros((400, 400), np.int32)
LABELS[:, 200:], LABELS[:30, :30] = 1, 2


def verify_labels(labels, *, crop_confidence=1.0, mask=None, min_agreement=None):
    """Verify `labels` against a mock model that predicts `LABELS`, and confuses crop with soil."""
    scores = np.eye(3)[LABELS]
    scores[LABELS == 1] = 1 - crop_confidence, crop_confidence, 0
    predictor = SimpleNamespace(predict_with_grid_scores=lambda _: (LABELS[None], scores[None]))
    graph = SimpleNamespace(
        camera=None,
        moves=None,
        precision="float32",
        model=SimpleNamespace(classes=CLASSES, predictor=predictor),
    )
    sample = ExportSample(np.zeros((400, 400, 3), np.uint8), mask)
    return ExportVerifier(graph, [sample], min_agreement).verify_export(lambda _: labels)


def relabel_region(region, label):
    labels = LABELS.copy()
    labels[region] = label
    return labels


def test_changed_labels_count_by_the_models_confidence():
    labels = relabel_region(np.s_[:, 200:216], 0)
    result = verify_labels(labels, crop_confidence=0.5)
    assert result.agreement.pixels == 0.96 and result.loss.mean_iou < 1
    with pytest.raises(DataError, match=r"loses 7\.74 points of mIoU"):
        verify_labels(labels)


def test_masks_take_precedence_over_the_models_scores():
    labels = relabel_region(np.s_[:, 200:240], 0)
    assert verify_labels(labels, mask=labels.astype(np.uint8)).loss.mean_iou < -10
    with pytest.raises(DataError, match="points of mIoU"):
        verify_labels(labels, crop_confidence=0.5, mask=LABELS.astype(np.uint8))


def test_lost_living_pixels_are_rejected_although_nearly_all_pixels_agree():
    assert verify_labels(relabel_region(np.s_[0, :8], 0)).loss.living_recall == pytest.approx(100 * 8 / 900)
    with pytest.raises(DataError, match=r"10\.00% of the living pixels.*agreement of 0\.9994"):
        verify_labels(relabel_region(np.s_[:3, :30], 0))


def test_min_agreement_replaces_the_loss_limits():
    labels = relabel_region(np.s_[:, 200:240], 0)
    assert verify_labels(labels, min_agreement=0.89).loss.mean_iou > 10
    with pytest.raises(DataError, match=r"agrees with predict on 90\.00%"):
        verify_labels(labels, crop_confidence=0.5, min_agreement=0.995)


def test_min_agreement_rejects_a_lost_class():
    expected = np.ones((1000, 1000), np.int32)
    expected[:50, :50] = 0
    agreement = AgreementStats(CLASSES, [(expected, np.ones_like(expected))])
    assert agreement.pixels == 0.9975 and agreement.by_class == {"soil": 0, "crop": 0.9975}
    assert "'soil'" in describe_low_agreement(agreement, 0.995)


def test_expected_confusion_matches_a_loop_over_pixels():
    rng = np.random.default_rng(0)
    labels, scores = rng.integers(3, size=(6, 8)), rng.dirichlet(np.ones(3), (3, 2))
    mask = rng.choice([0, 1, 2, VOID], (6, 8)).astype(np.uint8)
    expected = np.zeros((3, 3))
    for (row, column), label in np.ndenumerate(labels):
        is_void = mask[row, column] == VOID
        expected[:, label] += scores[row // 2, column // 4] if is_void else np.eye(3)[mask[row, column]]
    np.testing.assert_allclose(estimate_confusion(labels, scores, mask), expected)
