"""A run's schedule: when it validates, and how a validation plateau shortens it.

A plateau never selects a checkpoint. It only moves the end of the learning-rate schedule forward, so the run still
anneals and ends with its last model. Noisy scores are neither flat nor significantly stagnant.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np

from agriseg_tf.training.run_directory import AGREEMENT_METRIC, RunHistory

# Short epochs are not all validated and saved, because that would take longer than the training.
_MIN_STEPS_BETWEEN_CHECKPOINTS = 200
_MIN_CHECKPOINTS = 10
# A plateau: all scores in the second half of the training so far, and at least this many, lie within this range.
_MIN_PLATEAU_SCORES, _PLATEAU_RANGE = 3, 0.01
# Or at least this many have a linear trend that gains under that range, even with two standard errors added.
_MIN_TREND_SCORES = 4
# No plateau counts before this fraction of the planned epochs.
_MIN_PROGRESS = 0.2
# After a plateau, the learning rate reaches zero at this multiple of the epochs so far.
_ANNEALING_FACTOR = 1.5


def list_validation_epochs(epoch_count: int, steps_per_epoch: int) -> list[int]:
    """Return the numbers of the epochs after which a run validates and saves a checkpoint, including the last."""
    interval = min(
        math.ceil(_MIN_STEPS_BETWEEN_CHECKPOINTS / steps_per_epoch), epoch_count // _MIN_CHECKPOINTS
    )
    interval = max(1, interval)
    return [*range(interval, epoch_count, interval), epoch_count]


def find_final_epoch(
    history: RunHistory, validation_epochs: Sequence[int], class_names: Collection[str]
) -> int:
    """Decide where a run of default length ends. It depends only on its arguments, so a resumed run agrees.

    Args:
        history: The run so far.
        validation_epochs: From `list_validation_epochs`, for the planned length.
        class_names: The classes of the training masks. While the model never predicts one, there is no plateau.

    Returns:
        One of `validation_epochs`: the last, unless the history contains a plateau.
    """
    scores = history.get_validation_scores() or history.get_validation_scores(AGREEMENT_METRIC)
    epochs, planned_epochs = list(scores), validation_epochs[-1]
    for count, epoch in enumerate(epochs, 1):
        if count < _MIN_PLATEAU_SCORES or epoch < _MIN_PROGRESS * planned_epochs:
            continue
        window_start = min(epochs[count - _MIN_PLATEAU_SCORES], epoch / 2)
        window = [scores[number] for number in epochs[:count] if number >= window_start]
        predicts_all = set(history.never_predicted.get(epoch, ())).isdisjoint(class_names)
        if predicts_all and _is_plateau(window):
            return next(
                (end for end in validation_epochs if end >= _ANNEALING_FACTOR * epoch), planned_epochs
            )
    return planned_epochs


def _is_plateau(scores: Sequence[float]) -> bool:
    if max(scores) - min(scores) <= _PLATEAU_RANGE:
        return True
    if len(scores) < _MIN_TREND_SCORES:
        return False
    (gain, _), covariance = np.polyfit(np.linspace(0, 1, len(scores)), scores, 1, cov=True)
    return bool(gain + 2 * math.sqrt(covariance[0, 0]) <= _PLATEAU_RANGE)
