import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import keras
import numpy as np
import pytest
from PIL import Image

import agriseg_tf as ag
from agriseg_cli.main import main
from agriseg_tf.media.video.reader import VideoFileSource
from agriseg_tf.media.video.writer import open_video_writer
from agriseg_tf.models import BACKBONES
from agriseg_tf.training import RunFolder, Settings, devices, schedule, train
from agriseg_tf.training.callbacks import CheckpointCallback
from agriseg_tf.training.model_factory import _map_inherited_classes
from agriseg_tf.training.run_directory import RunHistory, hash_dataset
from tests.helpers.small_network import Small

pytestmark = pytest.mark.slow

TINY_MODEL_OPTIONS = ["--backbone", "paper", "--image-size", "16x24"]


def run_command(*arguments):
    return main([str(argument) for argument in arguments])


@pytest.fixture(scope="module")
def paths(scenes, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    scenes.save(root / "data")
    assert (
        run_command("train", root / "data", "-o", root / "run.v1.2", *TINY_MODEL_OPTIONS, "--epochs", 3) == 0
    )
    return root / "data", root / "run.v1.2"


def test_registered_backbone_trains_for_its_default_length(paths, tmp_path, monkeypatch, capsys):
    command = "train", paths[0], "-o", tmp_path / "run", "--model", "softmax", "--backbone", "custom"
    assert run_command(*command) == 2
    assert "accurate, large, fast, medium, paper" in capsys.readouterr().err

    paper = BACKBONES["paper"]
    monkeypatch.setitem(
        BACKBONES, "custom", replace(paper, steps=30, size=paper.size.with_fixed_size((16, 24)))
    )
    assert run_command(*command) == 0
    assert len(ag.training.RunFolder(tmp_path / "run").history()) == 2


def call_at_epoch(number, action):
    return [keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: epoch + 1 == number and action())]


def raise_interrupt():
    raise KeyboardInterrupt


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_run_records_its_resolved_settings_and_frames(paths):
    run = RunFolder(paths[1])
    settings, _ = run.read_settings()
    model = ag.models.load(run.last)
    assert (settings.seed, settings.transfer, settings.batch_size) == (0, False, 6)
    assert np.float32(settings.learning_rate) == model.optimizer.learning_rate.numpy()
    assert run.restore_splits(ag.data.load(paths[0]))
    assert run.read_frame_names() == {
        split: [f"{split}/images/{split}_{n:04}.png" for n in range(count)]
        for split, count in (("train", 7), ("val", 3))
    }


def test_run_of_release_0_1_resumes_with_its_original_fallback_val(scenes, tmp_path):
    frames = scenes.frames("train")
    ag.data.Dataset(scenes.classes, {"train": frames}).save(tmp_path / "data")
    (tmp_path / "data/held_out.json").write_text('{"version": 1, "frames": ["train_0002"]}')
    data = ag.data.load(tmp_path / "data")
    *first, last = sorted([*data.frames("train"), *data.frames("val")], key=lambda frame: frame.name)
    original = replace(data, splits={"train": first, "val": [last]}, has_fallback_val=False)
    run = train(original, tmp_path / "run", Settings(backbone="paper", image_size=(16, 24), epochs=1))
    (run.path / "trained_on.json").unlink()

    for epochs in (2, 3):
        train(data, run.path, Settings(epochs=epochs), resume=True)
        assert len(run.history()) == epochs and run.read_settings()[1] == hash_dataset(original)
    assert run.read_frame_names()["val"] == [f"train/images/{Path(last.name).name}"]
    assert run.restore_splits(replace(data, splits={**data.splits, "train": first[1:3]})) is None


def test_overwrite_is_atomic_and_resume_reproduces_the_weights(scenes, paths, tmp_path):
    directory = shutil.copytree(paths[1], tmp_path / "run")
    (directory / "notes.txt").write_text("custom")
    before, old_events = read_files(directory), set(directory.glob("logs/*/*"))

    def check_old_run_is_intact():
        assert before.items() <= read_files(directory).items()
        assert run_command("train", paths[0], "-o", directory, "--overwrite") == 2

    settings = Settings(backbone="paper", image_size=(16, 24), epochs=3)
    with pytest.raises(KeyboardInterrupt):
        train(
            scenes,
            directory,
            settings,
            overwrite=True,
            callbacks=call_at_epoch(1, check_old_run_is_intact) + call_at_epoch(3, raise_interrupt),
        )
    assert len(RunFolder(directory).history()) == 2 and old_events.isdisjoint(directory.glob("logs/*/*"))

    # Convert the run to the format of release 0.1.0.
    shutil.rmtree(directory / ".agriseg")
    (directory / "trained_on.json").unlink()
    stored = json.loads((directory / "settings.json").read_text())
    for name in ("mapping", "fill_void", "teacher_frames", "bit_depth", "data_version", "adaptive_length"):
        del stored[name]
    defaults = dict.fromkeys(["batch_size", "learning_rate", "seed", "transfer"])
    (directory / "settings.json").write_text(json.dumps(stored | defaults | {"version": 1}))
    (directory / "history.json").write_text(
        json.dumps({"version": 1, "epochs": RunFolder(directory).history()})
    )

    run = train(scenes, directory.rename(tmp_path / "moved"), resume=True)
    assert len(run.history()) == 3 and run.read_settings() == RunFolder(paths[1]).read_settings()
    uninterrupted, resumed = (ag.models.load(path) for path in (paths[1] / "last.keras", run.last))
    for expected, actual in zip(uninterrupted.get_weights(), resumed.get_weights(), strict=True):
        np.testing.assert_array_equal(expected, actual)
    assert (run.path / "notes.txt").read_text() == "custom"


@pytest.mark.parametrize(
    ("command", "change"),
    [
        (["train", "--overwrite"], "model.keras"),
        (["train", "--resume"], "model.keras"),
        (["train", "--overwrite"], "export_samples/custom.jpg"),
        (["demo", "--overwrite"], "notes.txt"),
    ],
)
def test_foreign_files_are_never_replaced(paths, tmp_path, capsys, command, change):
    directory = shutil.copytree(paths[1], tmp_path / "run")
    (directory / change).write_text("custom")
    before = read_files(directory)
    assert run_command(*command, *[paths[0]] * (command[0] == "train"), "-o", directory) == 2
    assert read_files(directory) == before and "--overwrite" not in capsys.readouterr().err


def test_last_checkpoint_wins_without_significance_and_unpredicted_classes_are_reported(
    scenes, paths, tmp_path, capsys
):
    run = RunFolder(shutil.copytree(paths[1], tmp_path / "run"))
    shutil.rmtree(run.path / ".agriseg")
    history = run.history()
    history[0]["val_mean_iou"] = 0.99
    run.write_history(RunHistory(1, {3: ["person"]}, history))
    assert run_command("train", paths[0], "-o", run.path, "--resume") == 0
    assert run.read_history().best == 3 and run.best.read_bytes() == run.last.read_bytes()
    stderr = capsys.readouterr().err
    assert ag.models.load(run.best).never_predicted == ("person",)
    assert "never predicts person" in stderr and "Epoch 1 scored 99.0" in stderr and "Device: the" in stderr


def test_init_matches_classes_by_name_and_mapping(scenes, capsys):
    first, second, *_ = scenes.classes.names
    initial_model = Mock(class_frequencies=[0.1, 0.2, 0.6, 0.1])
    initial_model.classes.names = [first.upper(), "rare", "common", "other"]
    names = _map_inherited_classes(initial_model, scenes, {"rare": second, "common": second, "typo": first})
    assert names == {first: first.upper(), second: "common"}
    stderr = capsys.readouterr().err
    assert all(name in stderr for name in ("typo", "other", scenes.classes.names[2]))


def test_unusable_gpu_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_DRIVER_PATHS", [tmp_path])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name in ("get_visible_devices", "list_physical_devices"):
        monkeypatch.setattr(devices.tf.config, name, lambda kind: [])
    assert "'.[gpu]'" in devices.describe_devices(Mock(num_replicas_in_sync=1))


@pytest.mark.parametrize("bias", ["sky=1e39", "sky=nan", "sky", "=1"])
def test_invalid_bias_is_rejected(capsys, bias):
    with pytest.raises(SystemExit, match="2"):
        run_command("predict", "offroad", "a.jpg", "-o", "out", "--bias", bias)
    assert "person=1.5" in capsys.readouterr().err


def test_run_is_not_replaced_or_resumed_with_other_settings_or_data(paths, tmp_path, capsys):
    data, run = paths
    before = (run / "model.keras").read_bytes()
    assert run_command("train", data, "-o", run, *TINY_MODEL_OPTIONS) == 2
    assert run_command("train", data, "-o", run, "--resume", "--backbone", "fast") == 2
    shutil.copytree(data, tmp_path / "fewer", ignore=shutil.ignore_patterns("train_0000.*"))
    assert run_command("train", tmp_path / "fewer", "-o", run, "--resume") == 1
    assert (run / "model.keras").read_bytes() == before
    assert "--init" in capsys.readouterr().err


def test_init_rejects_another_family(paths, tmp_path, capsys):
    assert run_command("train", paths[0], "-o", tmp_path, "--init", paths[1], "--model", "reranker") == 2
    assert "cannot initialize a reranker" in capsys.readouterr().err


def test_divergence_stops_the_run_with_advice(paths, tmp_path, capsys):
    assert (
        run_command(
            "train", paths[0], "-o", tmp_path, *TINY_MODEL_OPTIONS, "--epochs", 3, "--learning-rate", 1e30
        )
        == 1
    )
    assert "--learning-rate" in capsys.readouterr().err


def test_predict_disambiguates_equal_stems_and_continues_after_a_corrupt_input(
    scenes, paths, tmp_path, capsys
):
    image = scenes.frames("test")[0].image()
    for directory, pixels in (("a", image), ("b", image[:20])):
        ag.data.write_image(tmp_path / directory / "x.png", pixels)
    (tmp_path / "a/bad.jpg").write_bytes(b"junk")
    out = tmp_path / "out"
    assert run_command("predict", paths[1], tmp_path / "a", tmp_path / "b", "-o", out, "--overlay") == 1
    assert "bad.jpg" in capsys.readouterr().err
    assert sorted(path.name for path in out.glob("?_x*")) == [
        "a_x.png",
        "a_x_overlay.jpg",
        "b_x.png",
        "b_x_overlay.jpg",
    ]
    expected = np.take(scenes.classes.ids, ag.models.load(paths[1]).predict_on_batch(image[None])[0])
    with Image.open(out / "a_x.png") as labels:
        assert labels.mode == "P"
        np.testing.assert_array_equal(labels, expected)
    assert run_command("predict", paths[1], tmp_path / "b", "-o", tmp_path / "b", "--overwrite") == 2


def test_predict_labels_each_frame_of_a_video(scenes, paths, tmp_path):
    with open_video_writer(tmp_path / "drive.mp4", 10) as write:
        for frame in scenes.frames("train"):
            write(frame.image())
    assert run_command("predict", paths[1], tmp_path / "drive.mp4", "-o", tmp_path / "out", "--overlay") == 0
    assert len(list((tmp_path / "out/drive").glob("*.png"))) == 7
    assert len(list(VideoFileSource(tmp_path / "out/drive_overlay.mp4").read_frames())) == 7


@pytest.mark.parametrize("content", [b"", b"PK\x05\x06" + bytes(18)])
def test_corrupt_model_file_is_named(tmp_path, capsys, content):
    (tmp_path / "m.keras").write_bytes(content)
    assert run_command("predict", tmp_path / "m.keras", tmp_path, "-o", tmp_path) == 1
    assert "m.keras" in capsys.readouterr().err


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_help_and_check_do_not_import_tensorflow(paths):
    result = run_python(
        "import sys; from agriseg_cli.main import main, build_parser; build_parser().format_help();"
        "assert 'numpy' not in sys.modules;"
        f"assert main(['check', {str(paths[0])!r}]) == 0; assert 'tensorflow' not in sys.modules"
    )
    assert result.returncode == 0, result.stderr


def test_subprocess_prints_only_the_result_and_no_tensorflow_logs(paths):
    arguments = ["evaluate", str(paths[1]), str(paths[0]), "--json"]
    result = run_python(f"from agriseg_cli.main import main; main({arguments!r})")
    assert json.loads(result.stdout)["split"] == "test"
    assert result.stderr.splitlines() == [f"Scoring the 3 test frames of {paths[0]}."]


def test_plateau_shortens_a_default_run_and_resume_reproduces_it(scenes, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(BACKBONES, "fast", Small)
    monkeypatch.setattr(ag.models.Softmax, "get_default_epoch_count", lambda *_: 10)
    monkeypatch.setattr(schedule, "_PLATEAU_RANGE", 1)
    monkeypatch.setattr(CheckpointCallback, "_find_unpredicted_classes", lambda _: [])
    data = replace(scenes, splits=dict.fromkeys(["train", "val"], scenes.frames("train")))
    settings = Settings("softmax", "fast", image_size=(64, 64), weights="none")
    uninterrupted = train(data, tmp_path / "uninterrupted", settings)
    assert re.search("(?s)up to 10 epochs.*Estimated time.*Epoch 3/10.*Epoch 5/5", capsys.readouterr().err)
    assert len(uninterrupted.history()) == uninterrupted.read_history().best == 5

    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path / "run", settings, callbacks=call_at_epoch(5, raise_interrupt))
    run = train(data, tmp_path / "run", resume=True)
    weights = (ag.models.load(path).get_weights() for path in (uninterrupted.best, run.best))
    for expected, actual in zip(*weights, strict=True):
        np.testing.assert_array_equal(actual, expected)
    assert len(train(data, run.path, Settings(epochs=7), resume=True).history()) == 7
