import cv2
import numpy as np
import pytest

from agriseg_tf.data import read_image, synthetic
from agriseg_tf.inference.visibility import compute_visibility


def add_noise(image, deviation):
    noise = np.random.default_rng(0).standard_normal(image.shape, np.float32)
    return np.clip(image + deviation * noise, 0, 255).astype(np.uint8)


@pytest.fixture(scope="module")
def scene():
    return synthetic(1, 1, 1, size=(240, 320)).frames("train")[0].image()


def test_black_overexposed_and_covered_frames_are_not_visible(scene):
    rows, columns = np.mgrid[:240, :320]
    glow = np.exp(-((columns - 130) ** 2 + (rows - 100) ** 2) / 3e4)[..., None]
    frames = {
        "black": 0 * scene,
        "black at high gain": add_noise(0 * scene + 15, 10),
        "black with a timestamp": cv2.putText(0 * scene, "2024-05-01 12:00", (5, 230), 0, 0.6, (255,) * 3, 2),
        "white": 0 * scene + 255,
        "overexposed": add_noise(30.0 * scene + 100, 0),
        "mud": add_noise(0 * scene + (90, 60, 40), 3),
        "a finger": add_noise(glow * (200, 30, 20), 3),
        "a smear": add_noise(cv2.GaussianBlur(scene, (0, 0), 20), 2),
    }
    assert [name for name, frame in frames.items() if compute_visibility(frame[None])[0]] == []


def test_dim_and_hazy_scenes_are_visible_in_any_batch(scene):
    batch = np.stack([scene, add_noise(0.25 * scene, 2), 0 * scene, add_noise(0.3 * scene + 150, 1)])
    assert compute_visibility(batch).numpy().tolist() == [1, 1, 0, 1]


def test_real_dusk_and_bare_soil_are_visible(real_data):
    dusk = sorted(real_data.glob("camvid/train/images/0001TP*"))[::6]
    soil = sorted(real_data.glob("soy/train/images/*"))[::30]
    assert dusk and soil
    for path in dusk + soil:
        image = read_image(path)
        assert compute_visibility(np.stack([image, add_noise(0.3 * image, 2)])).numpy().all(), path
