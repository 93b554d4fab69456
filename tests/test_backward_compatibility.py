"""Files that earlier releases wrote, which every later one must open. Add to tests/stored; never change it."""

import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest

from agriseg_tf import data, models
from agriseg_tf.camera import Camera
from agriseg_tf.classes import VOID
from agriseg_tf.data.frame_metadata import FrameMetadata
from agriseg_tf.errors import DataError
from agriseg_tf.io.output_directory import open_output
from agriseg_tf.labeling.annotation_store import UNLABELED, AnnotationStore
from agriseg_tf.training import RunFolder, Settings, train, v2_migration

V1, V2 = (Path(__file__).parent / "stored" / version for version in ("v1", "v2"))
CAMERA = Camera((1080, 1920), (864.936, 864.936), (959.5, 539.5), (0.084336, -0.012107, 0, 0))


def make_striped_mask(*values):
    return np.repeat(values, 6 * 32).reshape(18, 32)


def test_camera_file():
    assert Camera.read_file(V1 / "camera.json") == CAMERA


@pytest.mark.parametrize("directory", ["dataset", "labelling"])
def test_dataset_with_metadata_from_frames_json_or_jpeg_comments(directory):
    dataset = data.load(V1 / directory)
    assert (dataset.classes.names, dataset.classes.ids, dataset.camera) == (("soil", "=maïs"), (3, 7), CAMERA)
    [validation_frame], [unfinished, _] = dataset.frames("val"), dataset.frames("train")
    np.testing.assert_array_equal(validation_frame.mask(), make_striped_mask(0, 1, 1))
    np.testing.assert_array_equal(unfinished.mask(), make_striped_mask(1, VOID, VOID))
    assert unfinished.metadata == FrameMetadata(
        "north/GH010042.MP4", 1.0, "north/GOPR0042", "4517aa8c8fda", CAMERA
    )


def test_labelling_work():
    directory = AnnotationStore(V1 / "labelling")
    entries = list(directory.frames.values())
    assert [entry.state for entry in entries] == ["done", "started", "done", "unlabeled"]
    np.testing.assert_array_equal(directory.read_labels(entries[1]), make_striped_mask(1, VOID, UNLABELED))


def test_run_of_version_1():
    run = RunFolder(V1 / "run")
    settings = Settings("deep-ssvm", "paper", epochs=1, batch_size=1, image_size=(16, 24))
    assert run.read_settings() == (settings, "79ba0c16387ad1065771c5dff95e5dbc")
    assert [round(epoch["val_mean_iou"], 3) for epoch in run.history()] == [0.886]
    assert (run.read_history().best, run.read_frame_names()) == (1, None)


def test_run_of_version_2_and_its_manifest(tmp_path):
    run = RunFolder(V2 / "run")
    settings = Settings("deep-ssvm", "paper", 3, 6, 0.001, (16, 24), seed=0, transfer=False)
    assert (run.read_settings()[0], len(run.history()), run.read_history().best) == (settings, 3, 3)
    assert run.read_history().never_predicted == {2: ["building"], 3: ["building"]}
    assert run.read_frame_names()["val"] == [f"val/images/val_000{n}.png" for n in range(3)]
    with open_output(shutil.copytree(run.path, tmp_path / "run"), "train") as output:
        assert output.owns_file("settings.json")


@pytest.mark.parametrize("name", ["frames.json", "camera.json", "held_out.json", "to_label.json"])
def test_newer_format_version_is_rejected_by_name(tmp_path, name):
    root = shutil.copytree(V1 / "labelling", tmp_path / "later")
    (root / name).write_text((root / name).read_text().replace('"version": 1', '"version": 99'))
    with pytest.raises(DataError, match=f"{name} has format version 99"):
        data.load(root)


def extract_archive(path, directory):
    with tarfile.open(path) as archive:
        archive.extractall(directory)


def test_answers_of_version_2(tmp_path):
    store = AnnotationStore(shutil.copytree(V2 / "answers", tmp_path / "answers"))
    records = list(store.frames.values())
    assert [record.state for record in records] == ["started", "started", "started", "unlabeled"]
    expected = np.full((32, 48), UNLABELED)
    expected[4:7, 5:8], expected[20:23, 30:33], expected[10:13, 10:13] = 0, 1, VOID
    np.testing.assert_array_equal(store.read_labels(records[1]), expected)


@pytest.mark.slow
def test_interrupted_run_with_a_teacher_resumes_to_the_loss_of_its_release(tmp_path, monkeypatch):
    extract_archive(V2 / "teacher-run.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    run = train(data.load("data"), "run", resume=True)
    assert [epoch["loss"] for epoch in run.history()] == pytest.approx([1.05437, 1.08979], abs=0.01)


@pytest.mark.slow
def test_interrupted_run_resumes_after_its_bundled_teacher_was_replaced(tmp_path, monkeypatch, caplog):
    extract_archive(V2 / "teacher-run.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    teacher = models.load("teacher.keras")
    for variable in teacher.trainable_variables:
        variable.assign(variable * 0.9)
    teacher.save("teacher.keras")
    with pytest.raises(DataError, match="teacher has changed"):
        train(data.load("data"), "run", resume=True)

    monkeypatch.setattr(v2_migration, "BUNDLED_DIRECTORY", Path())
    # Only the teacher's labels may differ, not the images.
    image_path = min(Path("data/train/images").iterdir())
    original_content = image_path.read_bytes()
    data.write_image(image_path, 255 - data.read_image(image_path))
    with pytest.raises(DataError, match="teacher has changed"):
        train(data.load("data"), "run", resume=True)

    image_path.write_bytes(original_content)
    assert len(train(data.load("data"), "run", resume=True).history()) == 2
    assert "earlier release of the teacher" in caplog.text


RUN_EXPORT = """
import sys
import numpy as np
from {module} import Segmenter
segmenter = Segmenter(".")
results = [segmenter(frame, index / 10) for index, frame in enumerate(np.load(sys.argv[1])["frames"])]
np.savez("results", labels=[r.labels for r in results], confidence=[r.confidence for r in results])
"""


@pytest.mark.parametrize("version", ["v2", "v3"])
@pytest.mark.parametrize("module", ["segmenter", "agriseg_tf.runtime.segmenter"])
def test_onnx_export_gives_its_labels_with_its_own_runner_and_the_current_one(
    tmp_path, monkeypatch, module, version
):
    pytest.importorskip("onnxruntime")
    extract_archive(V2.with_name(version) / "onnx-export.tar.xz", tmp_path)
    monkeypatch.setenv("AGRISEG_LAZY_IMPORT", "1")
    frames_path = V2.with_name(f"{version}-predictions") / "onnx-export.npz"
    command = [sys.executable, "-c", RUN_EXPORT.format(module=module), frames_path]
    subprocess.run(command, cwd=tmp_path / "export", check=True)
    results, expected = np.load(tmp_path / "export/results.npz"), np.load(frames_path)
    assert len(np.unique(expected["labels"])) == 3
    assert np.mean(results["labels"] == expected["labels"]) > 0.999
    np.testing.assert_allclose(results["confidence"], expected["confidence"], atol=0.01)
