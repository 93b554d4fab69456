import pytest

from agriseg_tf.training.run_directory import RunHistory
from agriseg_tf.training.schedule import find_final_epoch

VALIDATION_EPOCHS = range(1, 13)


def create_history(scores, never_predicted=()):
    names = {epoch: list(never_predicted) for epoch in range(1, len(scores) + 1)}
    return RunHistory(None, names, [{"val_mean_iou": score / 100} for score in scores])


@pytest.mark.parametrize(
    ("scores", "final_epoch"),
    [
        pytest.param([87.3, 87.1], 12, id="too few scores"),
        pytest.param([87.3, 87.1, 87.4], 5, id="flat"),
        pytest.param([87.3, 87.1, 87.4, 89, 91], 5, id="the decision is final"),
        pytest.param([60, 80, 86, 86.2, 86.4], 8, id="flat later"),
        pytest.param([60, 61, 62, 62.6, 63.1, 63.5, 63.8, 64], 12, id="slowly rising"),
        pytest.param([77.3, 91.7, 86.9, 88.4, 88.0, 87.3, 86.6], 11, id="slowly falling"),
        pytest.param([75, 68, 71, 67, 70, 69, 72], 12, id="noisy after a lucky first score"),
    ],
)
def test_only_a_stagnant_validation_curve_shortens_a_run(scores, final_epoch):
    assert find_final_epoch(create_history(scores), VALIDATION_EPOCHS, ["crop"]) == final_epoch


def test_there_is_no_plateau_while_a_training_class_is_never_predicted():
    history = create_history([50, 50, 50], never_predicted=["weed"])
    assert find_final_epoch(history, VALIDATION_EPOCHS, ["crop", "weed"]) == 12
    assert find_final_epoch(history, VALIDATION_EPOCHS, ["crop"]) == 5
