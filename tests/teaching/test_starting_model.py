from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from agriseg_tf import data
from agriseg_tf.classes import ClassSet
from agriseg_tf.errors import DataError
from agriseg_tf.labeling import AnnotationStore
from agriseg_tf.labeling.annotation_store import UNLABELED
from agriseg_tf.teaching import filled_in, starting_model
from agriseg_tf.teaching.starting_model import StartingModel, is_bundled_model, read_starting_model

GROUND_TRUTH = np.broadcast_to(np.arange(60) // 20, (40, 60)).astype(np.uint8)


class MockTeacherScorer(SimpleNamespace):
    """Predicts class 0 correctly, and class 1 for both other classes."""

    def __call__(self, frame):
        return np.eye(3, dtype=np.float16)[np.minimum(GROUND_TRUTH, 1)]


def test_training_masks_are_the_models_labels_corrected_by_the_answers(tmp_path, monkeypatch):
    monkeypatch.setattr(StartingModel, "load_model", lambda self: None)
    monkeypatch.setattr(starting_model, "TeacherScorer", lambda *_: MockTeacherScorer(cache_key="mock"))
    colors = np.uint8([[150, 200, 245], [60, 150, 40], [120, 80, 50]])
    data.write_image(tmp_path / "images/a.png", colors[GROUND_TRUTH])
    store = AnnotationStore(tmp_path, ClassSet.from_names(["Himmel", "crop", "weed"]))
    store.starting_model = StartingModel("farm", {"sky": "Himmel"})
    labels = np.full_like(GROUND_TRUTH, UNLABELED)
    labels[[10, 20, 30], 50] = 2
    store.write_labels(store.find_frame("a"), labels)

    def compute_features(frame):
        return cv2.resize(frame.image(), (15, 10), interpolation=cv2.INTER_AREA).astype(np.float32)

    [frame] = filled_in(data.load(tmp_path), features=compute_features).frames("train")
    assert np.mean(frame.mask() == GROUND_TRUTH) > 0.97


def test_record_may_name_only_a_bundled_model(tmp_path):
    assert read_starting_model(tmp_path) is None
    starting_model.write_starting_model(tmp_path, StartingModel("../run/model", {}))
    with pytest.raises(DataError, match=r"starting_model\.json names the model '\.\./run/model'"):
        read_starting_model(tmp_path)


def test_local_file_with_a_bundled_name_is_not_a_bundled_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert is_bundled_model("farm")
    (tmp_path / "farm").mkdir()
    (tmp_path / "farm/model.keras").touch()
    assert not is_bundled_model("farm")
