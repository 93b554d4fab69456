import json
import shutil
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

import agriseg_tf as ag
from agriseg_cli.main import main
from agriseg_tf.camera import Camera
from agriseg_tf.classes import VOID, ClassSet
from agriseg_tf.data import Dataset
from agriseg_tf.errors import DataError
from agriseg_tf.evaluation import REPORT_FILES, evaluate
from agriseg_tf.training import RunFolder
from tests.helpers.field_labels import FIELD_CLASSES, make_field_labels

pytestmark = pytest.mark.slow

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)

    def make_frames(seeds):
        return [rng.integers(256, size=(96, 128, 3), dtype=np.uint8) for _ in seeds], list(
            map(make_field_labels, seeds)
        )

    return Dataset.from_arrays(FIELD_CLASSES, train=make_frames(range(2)), val=make_frames(range(2, 6)))


@pytest.fixture(scope="module")
def shared_model():
    return ag.models.Softmax(FIELD_CLASSES, backbone="paper", image_size=(16, 24))


@pytest.fixture
def model(shared_model):
    """A model that predicts soil everywhere."""
    shared_model.set_class_bias({"soil": 50})
    shared_model.trained_on, shared_model.camera = frozenset(), None
    return shared_model


def rename_classes(data, *names):
    return replace(data, classes=ClassSet.from_names(names))


def count_class_pixels(data, split="val"):
    return sum(frame.pixel_counts[:3] for frame in data.frames(split))


def test_training_frames_are_excluded_and_reported(model, data):
    first, *remaining = data.frames("val")
    model.trained_on = frozenset(frame.image_key for frame in (first, *data.frames("train")))
    report = evaluate(model, data, "val")
    assert report.left_out == [first.name] and "1 of 4 val frames" in str(report)
    assert [frame.name for frame in report.by_frame] == [frame.name for frame in remaining]
    assert report.confusion[:, 0].tolist() == (count_class_pixels(data) - first.pixel_counts[:3]).tolist()
    assert evaluate(model, data, "train").frames == 2

    model.trained_on = frozenset(frame.image_key for frame in data.frames("val"))
    with pytest.raises(DataError, match="Every val frame is excluded"):
        evaluate(model, data, "val")
    model.trained_on = None
    assert "not known which frames" in evaluate(model, data, "val").notes[0]


def test_classes_match_by_name_in_any_order(model, data):
    report = evaluate(model, rename_classes(data, "weed", "SOIL", "crop"), "val")
    assert report.confusion[:, 1].tolist() == count_class_pixels(data).tolist() and not report.notes


def test_mapping_applies_to_model_and_dataset_and_unmatched_classes_are_reported(model, data):
    renamed_data = rename_classes(data, "earth", "mud", "rock")
    report = evaluate(model, renamed_data, "val", mapping={"soil": "earth", "mud": "earth", "sand": "earth"})
    assert report.classes.names == ("earth", "(no match)")
    assert report.confusion.tolist() == [[count_class_pixels(data)[:2].sum(), 0], [0, 0]]
    assert [note.split(": ")[1].split(".")[0] for note in report.notes] == ["rock", "crop, weed", "sand"]
    with pytest.raises(DataError, match=r"earth, mud, rock.*soil, crop, weed.*`mapping`"):
        evaluate(model, renamed_data, "val")


def test_predicting_an_unmatched_class_is_an_error(model, data):
    report = evaluate(model, rename_classes(data, "earth", "crop", "weed"), "val")
    assert report.mean_iou == 0 and report.confusion[:2, 2].tolist() == count_class_pixels(data)[1:].tolist()


def test_mask_without_a_scored_class_is_not_reported_as_empty(model):
    masks = [np.full((96, 128), value, np.uint8) for value in (0, 2, VOID)]
    data = Dataset.from_arrays(FIELD_CLASSES, val=([np.zeros((96, 128, 3), np.uint8)] * 3, masks))
    report = evaluate(model, rename_classes(data, "soil", "crop", "rock"), "val")
    assert [frame.name for frame in report.suspects] == ["val_0002"] and "val_0001" in report.notes[-1]


def test_model_with_a_camera_is_scored_on_undistorted_frames_and_masks(model, data):
    model.camera = camera = Camera((96, 128), (70, 70), (64, 48), (0.1, 0, 0, 0))
    corrected = sum(
        np.bincount(camera.undistort_mask(f.mask()).ravel(), minlength=3) for f in data.frames("val")
    )
    assert corrected[1] != count_class_pixels(data)[1]
    assert evaluate(model, data, "val").confusion[1, 0] == corrected[1]
    assert evaluate(model, replace(data, camera=camera), "val").confusion[1, 0] == count_class_pixels(data)[1]
    assert evaluate(model, data, "val", corrected=True).confusion[1, 0] == count_class_pixels(data)[1]


@pytest.fixture
def run_evaluate(model, data, tmp_path, monkeypatch):
    """Runs the command in a directory that contains `data`, with `model` as any MODEL."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ag.models, "load", lambda name, **options: model)
    data.save("data")
    return lambda *arguments: main(["evaluate", "run", "data", *arguments])


def test_command_replaces_only_an_earlier_report(run_evaluate, tmp_path, capsys):
    output_directory = tmp_path / "out"
    output_directory.mkdir()
    Image.new("L", (1, 1)).save(output_directory / "recall.png")
    assert run_evaluate("-o", "out", "--overwrite") == 2 and "recall.png" in capsys.readouterr().err
    (output_directory / "recall.png").rename(output_directory / "mine.png")

    assert run_evaluate("-o", "out", "--json", "--against", "old") == 0
    printed = json.loads(capsys.readouterr().out)
    assert {"version": 1, **printed} == json.loads((output_directory / "report.json").read_text())
    assert printed["against"]["model"] == "old" and printed["against"]["verdict"] == "within noise"
    assert {path.name for path in output_directory.glob("[!.]*")} == {*REPORT_FILES, "mine.png"}

    with ag.evaluation.open_report_directory(output_directory, overwrite=True) as output:
        assert output.owns_file("recall.png") and not output.owns_file("mine.png")
    # Only the manifest identifies a report's files.
    shutil.rmtree(output_directory / ".agriseg")
    assert run_evaluate("-o", "out", "--overwrite") == 2


def test_run_without_recorded_frames_recovers_them_only_from_unchanged_data(
    run_evaluate, model, tmp_path, monkeypatch, capsys
):
    shutil.copytree(STORED_DIRECTORY / "v1/run", tmp_path / "run")
    model.trained_on = None
    assert run_evaluate() == 0 and "was trained with other train and val frames" in capsys.readouterr().out
    monkeypatch.setattr(RunFolder, "restore_splits", lambda run, data: data)
    assert run_evaluate() == 0 and "not known" not in capsys.readouterr().out


def test_notes_of_the_command_name_flags(run_evaluate, tmp_path, capsys):
    classes_path = tmp_path / "data/classes.csv"
    classes_path.write_text(classes_path.read_text().replace("weed", "rock"))
    assert run_evaluate() == 0
    assert "--mapping matches classes" in capsys.readouterr().out


def test_image_size_applies_to_the_model_but_not_to_the_baseline(data, tmp_path, capsys):
    keras.utils.set_random_seed(0)
    model = ag.models.Softmax(FIELD_CLASSES, backbone="fast", image_size=(32, 64), weights=None)
    # Equalize the mean scores, so that the labels depend on the image and its working size.
    costs = model(data.frames("val")[0].image()[None])["unary"].numpy().mean((0, 1, 2))
    model.set_class_bias(dict(zip(FIELD_CLASSES.names, (costs - costs.mean()).tolist(), strict=True)))
    model.trained_on = frozenset({data.frames("val")[0].image_key})
    model.save(model_path := tmp_path / "model.keras")
    data.save(tmp_path / "data")
    arguments = [model_path, tmp_path / "data", "--image-size", "96x128", "--against", model_path, "--json"]
    assert main(["evaluate", *map(str, arguments)]) == 0
    actual = json.loads(capsys.readouterr().out)
    assert actual["confusion"] == evaluate(model.with_image_size((96, 128)), data, "val").confusion.tolist()
    assert actual["mean_iou"] != actual["against"]["mean_iou"] == evaluate(model, data, "val").mean_iou
    assert actual["frames"] == 3


@pytest.mark.parametrize(
    ("mapping", "expected"),
    [
        ({"maize": "crop"}, {"action": "swap", "first": "maize", "second": "weed"}),
        ({"maize": "crop", "barley": "crop"}, None),
    ],
)
def test_swap_repair_names_the_datasets_classes_unless_they_are_merged(model, monkeypatch, mapping, expected):
    labels = make_field_labels(0)
    classes = ClassSet.from_names(["soil", "maize", "weed", "barley"])
    data = Dataset.from_arrays(
        classes, val=([np.zeros((96, 128, 3), np.uint8)], [np.uint8([0, 2, 1])[labels]])
    )
    prediction = labels[None], np.eye(3, dtype=np.float32)[labels][None]
    monkeypatch.setattr(model.predictor, "predict_with_grid_scores", lambda inputs: prediction)
    (suspect,) = evaluate(model, data, "val", mapping=mapping).suspects
    assert (suspect.cause.kind, suspect.cause.repair) == ("swapped", expected)
