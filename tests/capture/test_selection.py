from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from agriseg_cli.main import main
from agriseg_tf.capture import extract_frames, select_frames
from agriseg_tf.data import read_image
from tests.helpers.video_factory import create_video


def create_scene_frames(counts):
    """Return `counts[i]` frames of each scene i, which differ by noise and vibration, and their scene indices."""
    rng = np.random.default_rng(0)
    views = [
        cv2.resize(rng.integers(20, 230, (9, 16, 3), np.uint8), (514, 290), interpolation=cv2.INTER_NEAREST)
        for _ in counts
    ]
    scene_indices = np.repeat(np.arange(len(counts)), counts)
    return [
        views[index][:288, rng.integers(2) :][:, :512] + rng.integers(0, 9, (288, 512, 1), np.uint8)
        for index in scene_indices
    ], scene_indices


def test_each_scene_is_selected_once_regardless_of_its_duration():
    images, scene_indices = create_scene_frames([40, 2, 10, 1])
    assert scene_indices[select_frames(images, 4)].tolist() == [0, 1, 2, 3]
    assert select_frames(create_scene_frames([1] * 9)[0], 3) == [0, 4, 8]


def test_blurred_and_badly_exposed_frames_are_selected_last():
    images, _ = create_scene_frames([8, 8])
    degraded = [cv2.blur(images[0], (15, 15)), cv2.blur(images[9], (15, 1)), images[1] // 16, images[2] | 248]
    assert min(select_frames(degraded + images, 15)) >= len(degraded)
    assert len(set(select_frames(degraded + images, 18))) == 18


def test_identical_frames_still_give_the_requested_count():
    assert len(set(select_frames([np.zeros((48, 64, 3), np.uint8)] * 9, 4))) == 4


def test_model_uncertainty_decides_among_neighbors():
    images, _ = create_scene_frames([1] * 6)

    def compute_scores(batch):
        probability = 0.55 if any(np.array_equal(batch[0], images[index]) for index in (1, 3)) else 0.99
        return np.tile([probability, 1 - probability], (1, 4, 4, 1))

    assert select_frames(images, 2, SimpleNamespace(scores=compute_scores)) == [1, 3]


def test_count_applies_to_each_campaign(tmp_path):
    for name, first_index in (("a/1.mp4", 0), ("a/2.mp4", 50), ("b/3.mp4", 100)):
        create_video(tmp_path / "videos" / name, 50, first_index=first_index)
    result = extract_frames(tmp_path / "videos", tmp_path / "out", select=3)
    assert [metadata.video[0] for metadata in result.frames.values()] == list("aaabbb")
    assert (result.sampled, set((tmp_path / "out" / "images").iterdir())) == (15, set(result.frames))


@pytest.mark.slow
def test_command_uses_the_model_and_its_camera(tmp_path):
    import agriseg_tf as ag

    model = ag.models.Softmax(ag.classes.FARM, backbone="fast", image_size=(64, 64), weights=None)
    model.camera = ag.camera.Camera.load("gopro-hero3")
    model.save(tmp_path / "m.keras")
    command = ["frames", str(create_video(tmp_path / "a.mp4", 50)), "-o", str(tmp_path / "out")]
    assert main([*command, "--model", str(tmp_path / "m.keras")]) == 2
    assert main([*command, "--model", str(tmp_path / "m.keras"), "--select", "2"]) == 0
    assert len(list((tmp_path / "out" / "images").iterdir())) == 2
    assert ag.camera.Camera.read_file(tmp_path / "out" / "camera.json") == model.camera


def test_real_selection_covers_every_drive_and_excludes_degraded_frames(real_data):
    paths = sorted((real_data / "camvid" / "train" / "images").iterdir())[::10]
    images = [read_image(path) for path in paths]
    images += [cv2.GaussianBlur(image, (0, 0), 3) for image in images[::9]]
    images += [cv2.blur(images[20], (15, 1)), images[21] // 12, cv2.add(images[22], (200,) * 3)]
    selected = select_frames(images, 8)
    assert max(selected) < len(paths)
    assert {paths[index].name[:6] for index in selected} == {"0001TP", "0006R0", "0016E5"}
