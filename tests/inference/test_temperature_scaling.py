import numpy as np
import pytest
from scipy.special import softmax

from agriseg_tf.classes import VOID
from agriseg_tf.inference.temperature_scaling import compute_calibration_error, fit_temperature


@pytest.mark.parametrize("temperature", [0.6, 2.5])
def test_temperature_that_generated_the_masks_is_recovered(temperature):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (20, 30, 40, 5))
    masks = (logits / temperature + rng.gumbel(size=logits.shape)).argmax(-1).astype(np.uint8)
    masks[:, :5] = VOID
    upsampled_masks = masks.repeat(2, 1).repeat(3, 2)
    fitted = fit_temperature(zip(softmax(logits, -1), upsampled_masks, strict=True))
    assert fitted == pytest.approx(temperature, rel=0.06)
    before, after = (
        compute_calibration_error(
            zip(logits.argmax(-1), softmax(logits / divisor, -1).max(-1), masks, strict=True)
        )
        for divisor in (1, fitted)
    )
    assert after < 0.015 and before > 0.06


def test_void_masks_leave_the_temperature_at_one():
    assert fit_temperature([(np.full((2, 2, 2), 0.5), np.full((4, 4), VOID))]) == fit_temperature([]) == 1


def test_errors_of_opposite_sign_do_not_cancel():
    labels, confidence, mask = np.array([[0, 0, 0], [0.25, 0.75, 1.0], [0, 1, VOID]])
    assert compute_calibration_error([(labels, confidence, mask)]) == 0.75
