from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from agriseg_tf.data.frame_metadata import FrameMetadata
from agriseg_tf.training import RunFolder
from agriseg_tf.training.callbacks import CheckpointCallback
from agriseg_tf.training.checkpoint_selection import compute_noise_margin, is_significantly_better


@pytest.mark.parametrize(
    ("scores", "best_epoch"),
    [([0.80, 0.77, 0.78], 3), ([0.80, 0.77, 0.74, 0.71], 2), ([0.8, 0.2, 0.79], 3), ([None, None], 2)],
)
def test_new_checkpoint_is_best_within_the_margin_of_the_highest_score(tmp_path, scores, best_epoch):
    # The training and validation passes. In validation, class b is missed, and c and d are absent.
    confusions = [np.diag([1, 1, 1, 0]), np.array([[1, 0, 0, 0], [1, 0, 0, 0], [0] * 4, [0] * 4])]
    model = Mock(trainable_weights=[], **{"classes.names": "abcd"})
    checkpoints = CheckpointCallback(RunFolder(tmp_path), Mock(), 0, range(1, 9), margin=0.05)
    checkpoints.set_model(model)
    for epoch, score in enumerate(scores):
        model.confusion.counts.numpy.side_effect = confusions
        checkpoints.on_epoch_begin(epoch)
        if score:
            checkpoints.on_test_begin()
        checkpoints.on_epoch_end(epoch, {"val_mean_iou": score} if score else {})
    assert checkpoints.history.best == best_epoch
    expected = ["b", "d"] if scores[0] else ["d"]
    assert checkpoints.history.never_predicted[len(scores)] == list(model.never_predicted) == expected


def create_counts(detected_weeds, weeds):
    actual, detected = (
        np.stack([np.full(len(weeds), 1000), counts], -1) for counts in (weeds, detected_weeds)
    )
    return np.stack([actual, detected, detected], 1)


@pytest.mark.parametrize(
    ("weeds", "detected_later", "expected"),
    [
        ([100] * 30, [50] * 30, True),
        ([100] * 30, [96] * 30, False),
        ([3000] + [10] * 29, [10] * 30, False),
        ([100], [0], False),
    ],
)
def test_difference_is_significant_only_if_large_and_consistent_across_frames(
    weeds, detected_later, expected
):
    assert (
        is_significantly_better(create_counts(weeds, weeds), create_counts(detected_later, weeds), 0.05)
        == expected
    )


def test_frames_of_one_recording_count_as_one_scene(scenes):
    frames = scenes.frames("train")[:4]
    recording = [replace(frame, metadata=FrameMetadata(recording="drive")) for frame in frames]
    assert compute_noise_margin(recording) == 2 * compute_noise_margin(frames)
