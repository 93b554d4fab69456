"""`DeepSSVM.alternatives` and `agriseg predict --alternatives`."""

import keras
import numpy as np
import pytest
from PIL import Image

import agriseg_tf as ag
from agriseg_cli.main import main
from agriseg_tf.data import write_image
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.prediction import predict_files

pytestmark = pytest.mark.slow

TINY = {"backbone": "paper", "image_size": (16, 24)}


@pytest.fixture(scope="module")
def model(scenes):
    keras.utils.set_random_seed(0)
    return ag.models.DeepSSVM(scenes.classes, **TINY)


@pytest.fixture
def image(scenes):
    return scenes.frames("test")[0].image()


@pytest.fixture
def image_path(image, tmp_path):
    write_image(tmp_path / "field.png", image)
    return tmp_path / "field.png"


def test_first_alternative_equals_prediction_and_others_differ(model, image):
    labels, disagreement = model.alternatives(image[None], 3)
    assert labels.shape == (1, 3, 48, 80)
    np.testing.assert_array_equal(labels[:, 0], model.predict_on_batch(image[None]))
    np.testing.assert_array_equal(disagreement, (labels[:, 1:] != labels[:, :1]).mean(1))
    assert disagreement.any()
    assert not model.alternatives(image[None], 3, diversity=0).disagreement.any()


def test_invalid_arguments_are_rejected(model, image):
    with pytest.raises(UsageError, match=r"image\[None\]"):
        model.alternatives(image)
    with pytest.raises(DataError, match="Request fewer"):
        model.alternatives(np.zeros((1, 2400, 2400, 3), np.uint8), 100)
    with pytest.raises(UsageError, match="one frame's"):
        ag.plot.alternatives(image, np.zeros((1, 3, 48, 80)), model.classes)


def test_predict_writes_alternatives_and_overwrites_only_its_outputs(
    model, image, image_path, tmp_path, monkeypatch
):
    monkeypatch.setattr(ag.models, "load", lambda path: model)
    command = ["predict", "run", str(image_path), "-o", str(tmp_path / "out"), "--alternatives", "3"]
    assert main([*command, "--overlay"]) == 0
    directory, expected = tmp_path / "out/field_alternatives", model.alternatives(image[None], 3)
    written = [
        np.asarray(Image.open(directory / f"{name}.png")) for name in (1, 2, 3, "disagreement", "../field")
    ]
    np.testing.assert_array_equal(written[:3], np.take(model.classes.ids, expected.labels[0]))
    np.testing.assert_array_equal(written[3], np.round(255 * expected.disagreement[0]))
    np.testing.assert_array_equal(written[4], written[0])
    assert (directory / "overview.png").exists()

    assert main(command) == 2
    assert main([*command, "--overwrite"]) == 0 and not (directory / "overview.png").exists()
    (directory / "notes.txt").write_text("mine")
    assert main([*command, "--overwrite"]) == 2 and (directory / "notes.txt").exists()


def test_predict_rejects_alternatives_for_softmax_or_video(model, scenes, image_path, tmp_path):
    with pytest.raises(UsageError, match="needs a deep-ssvm"):
        predict_files(
            ag.models.Softmax(scenes.classes, **TINY), [image_path], tmp_path / "out", alternatives=3
        )
    (tmp_path / "drive.mp4").touch()
    with pytest.raises(UsageError, match="is a video"):
        predict_files(model, [image_path, tmp_path / "drive.mp4"], tmp_path / "out", alternatives=3)
    assert not (tmp_path / "out").exists()
