"""Unusual inputs to a model, and model files that were corrupted or tampered with."""

import json
import weakref
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import agriseg_tf as ag
from agriseg_cli.main import main
from agriseg_tf.classes import FARM
from agriseg_tf.errors import DataError
from agriseg_tf.media.video.reader import VideoFileSource
from agriseg_tf.media.video.writer import open_video_writer
from agriseg_tf.ops import library
from agriseg_tf.prediction import predict_files
from agriseg_tf.training import Settings, train

pytestmark = pytest.mark.slow

TINY_MODEL_OPTIONS = {"backbone": "paper", "image_size": (16, 24)}


def run_command(*arguments):
    return main([str(argument) for argument in arguments])


@pytest.fixture(scope="module")
def two_class_dataset():
    """Two of 18 classes, in frames of mixed sizes. `val` lacks one of the two."""
    rng = np.random.default_rng(0)
    masks = [np.where(np.tri(*size, dtype=bool), 13, 17) for size in ((35, 53), (20, 30), (35, 53))]
    images = [FARM.colors[mask] // 2 + rng.integers(0, 9, (*mask.shape, 3), np.uint8) for mask in masks]
    only_sky = np.where(masks[2] == 17, 17, 255)
    return ag.data.Dataset.from_arrays(FARM, train=(images[:2], masks[:2]), val=(images[2:], [only_sky]))


@pytest.fixture(scope="module")
def run(two_class_dataset, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("agriseg_tf.training.trainer.TensorBoard", lambda _: keras.callbacks.Callback())
        return train(
            two_class_dataset,
            tmp_path_factory.mktemp("run"),
            Settings(**TINY_MODEL_OPTIONS, epochs=1, batch_size=1),
        )


@pytest.fixture(scope="module")
def model(run):
    return ag.models.load(run.path)


@pytest.fixture(scope="module")
def softmax_model(two_class_dataset):
    keras.utils.set_random_seed(0)
    softmax_model = ag.models.Softmax(two_class_dataset.classes, **TINY_MODEL_OPTIONS)
    rng = np.random.default_rng(0)
    softmax_model.set_weights(
        [weights + rng.normal(0, 0.02, weights.shape) for weights in softmax_model.get_weights()]
    )
    return softmax_model


def test_absent_classes_are_excluded_from_the_means(model, two_class_dataset):
    assert all(np.isfinite(weights).all() for weights in model.get_weights())
    report = model.report(two_class_dataset, "val")
    assert report.mean_iou == pytest.approx(report.confusion[17, 17] / report.confusion[17].sum())
    assert "–" in next(line for line in str(report).splitlines() if line.startswith("tilled area"))


def test_untrained_ssvm_has_a_positive_finite_hinge_loss(two_class_dataset):
    untrained = ag.models.DeepSSVM(two_class_dataset.classes, **TINY_MODEL_OPTIONS)
    assert (
        0.1
        < untrained.evaluate(untrained.batches(two_class_dataset, "val"), return_dict=True, verbose=0)["loss"]
        < np.inf
    )


def test_train_rejects_an_invalid_dataset_before_writing(scenes_directory, tmp_path, capsys):
    (scenes_directory / "train/masks/train_0000.png").unlink()
    for command in (["check"], ["train", "-o", tmp_path / "run"]):
        assert run_command(*command, scenes_directory) == 1
        assert "train_0000.png has no mask" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_nan_weights_do_not_replace_the_last_valid_model(two_class_dataset, tmp_path, monkeypatch):
    class InjectNan(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if self.model.optimizer.iterations.numpy() == 2:
                weight = self.model.trainable_weights[0]
                weight.assign(np.full(weight.shape, np.nan))

    monkeypatch.setattr("agriseg_tf.training.trainer.TensorBoard", lambda _: InjectNan())
    no_val = ag.data.Dataset(two_class_dataset.classes, {"train": two_class_dataset.frames("train")})
    with pytest.raises(DataError, match="best model so far is still"):
        train(no_val, tmp_path, Settings("softmax", **TINY_MODEL_OPTIONS, epochs=3, batch_size=2))
    assert all(np.isfinite(weights).all() for weights in ag.models.load(tmp_path).get_weights())


def test_missing_op_library_affects_only_the_ssvm(run, softmax_model, tmp_path, monkeypatch, capsys):
    softmax_model.save(tmp_path / "softmax.keras")
    monkeypatch.setattr(library, "LIBRARY_PATH", tmp_path / "missing.so")
    monkeypatch.setattr(library, "load_op_library", library.load_op_library.__wrapped__)
    assert run_command("predict", tmp_path / "softmax.keras", run.samples, "-o", tmp_path / "a") == 0
    assert run_command("predict", run.path, run.samples, "-o", tmp_path / "b") == 1
    message = capsys.readouterr().err
    assert "To rebuild it" in message and len(message.splitlines()) == 1


def test_equivalent_image_files_get_identical_labels(softmax_model, scenes, tmp_path):
    gray = Image.fromarray(scenes.frames("train")[0].image()).convert("L").resize((525, 350))
    exif, image_directory = Image.Exif(), tmp_path / "champ de maïs"
    exif[0x0112] = 3
    image_directory.mkdir()
    gray.convert("RGB").save(image_directory / "reference.png")
    gray.convert("RGBA").save(image_directory / "alpha.PNG")
    gray.convert("CMYK").save(image_directory / "cmyk.tif")
    gray.rotate(180).save(image_directory / "rotated.png", exif=exif)
    Image.fromarray(np.asarray(gray).astype(np.uint16) * 257).save(image_directory / "深い.png")
    (image_directory / "._reference.png").write_bytes(b"junk")
    assert predict_files(softmax_model, [image_directory], tmp_path / "out").frame_count == 5
    assert len({path.read_bytes() for path in (tmp_path / "out").glob("*.png")}) == 1
    labels = ag.data.read_mask(tmp_path / "out/reference.png", FARM)
    assert labels.shape == (350, 525) and not np.array_equal(labels, labels[::-1, ::-1])


def test_export_gives_the_same_labels_at_1080p(softmax_model, scenes, tmp_path):
    sample = scenes.frames("train")[0].image()
    frame = np.asarray(Image.fromarray(sample).resize((1920, 1080)))[None]
    served = tf.saved_model.load(str(softmax_model.export(tmp_path, samples=[sample], verbose=False).path))
    labels = served.signatures["serving_default"](images=frame)["labels"].numpy()
    assert len(np.unique(labels)) > 1
    assert np.mean(labels == softmax_model.predict_on_batch(frame)) > 0.999


def test_no_tensor_is_larger_than_a_20_megapixel_input(model):
    shape = 1, 3648, 5472, 3
    graph = tf.function(model.predict_step).get_concrete_function(tf.TensorSpec(shape, tf.uint8)).graph
    sizes = [x.shape.num_elements() or 0 for op in graph.get_operations() for x in op.outputs]
    assert max(sizes) == np.prod(shape)
    assert model.predict_on_batch(np.zeros(shape, np.uint8)).shape == shape[:3]


def test_video_frames_in_memory_are_bounded(softmax_model, scenes, tmp_path, monkeypatch):
    with open_video_writer(tmp_path / "drive.mp4", 1) as write_frame:
        for _ in range(60):
            write_frame(scenes.frames("train")[0].image())
    read_frames, live_images, counts = VideoFileSource.read_frames, weakref.WeakValueDictionary(), []

    def read_and_count_frames(*arguments):
        for frame in read_frames(*arguments):
            live_images[len(counts)] = frame.image
            counts.append(len(live_images))
            yield frame

    monkeypatch.setattr(VideoFileSource, "read_frames", read_and_count_frames)
    predict_files(softmax_model, [tmp_path / "drive.mp4"], tmp_path / "labels")
    ag.capture.extract_frames(tmp_path / "drive.mp4", tmp_path / "frames")
    # `extract_frames` decodes one extra frame, to check the video.
    assert len(counts) == 121 and max(counts) <= 12


def create_layer_config(name, **config):
    return {"module": "keras.layers", "class_name": name, "config": config, "registered_name": None}


TAMPERINGS = {
    "missing weights": lambda config: (
        config["config"].update(backbone="fast") or config["config"].pop("weights")
    ),
    "remote weights": lambda config: config["config"].update(backbone="fast", weights="someone/else"),
    "another class": lambda config: config.update(create_layer_config("TFSMLayer", filepath="elsewhere")),
    "a layer as a metric": lambda config: config["compile_config"].update(
        metrics=[create_layer_config("StringLookup")]
    ),
    "a lambda": lambda config: config["compile_config"].update(
        loss={"class_name": "__lambda__", "config": {}}
    ),
    "a function": lambda config: config["compile_config"].update(
        loss={"module": "keras.utils", "class_name": "function", "config": "get_file"}
    ),
    "a later version": lambda config: config["config"].update(version=99),
    "no temperature": lambda config: config["config"].update(temperature=0),
    "an excessive size": lambda config: config["config"].update(image_size=[10**6, 10**6]),
    "control characters": lambda config: config["config"]["classes"][0].update(name="\x1b[2J"),
    "no classes": lambda config: config["config"].update(classes=None),
}


@pytest.mark.parametrize("tampering", TAMPERINGS)
def test_tampered_model_is_rejected_before_anything_is_built(run, tmp_path, monkeypatch, tampering):
    with zipfile.ZipFile(run.best) as original, zipfile.ZipFile(tmp_path / "m.keras", "w") as tampered:
        config = json.loads(original.read("config.json"))
        TAMPERINGS[tampering](config)
        for name in original.namelist():
            tampered.writestr(name, json.dumps(config) if name == "config.json" else original.read(name))
    monkeypatch.setattr(
        "agriseg_tf.backbones.hub.fetch_weights_file", lambda _: pytest.fail("contacted the hub")
    )
    for layer_class in (keras.layers.TFSMLayer, keras.layers.StringLookup):
        monkeypatch.setattr(layer_class, "from_config", lambda _: pytest.fail("built a foreign layer"))
    with pytest.raises(DataError, match=r"m\.keras cannot be opened"):
        ag.models.load(tmp_path / "m.keras")


def test_model_with_one_corrupt_byte_is_rejected(run, tmp_path):
    content = bytearray(run.best.read_bytes())
    content[len(content) // 4] ^= 0x40
    (tmp_path / "m.keras").write_bytes(content)
    with pytest.raises(DataError, match=r"damaged|corrupt"):
        ag.models.load(tmp_path / "m.keras")


def test_model_compiled_with_builtin_keras_objects_loads(two_class_dataset, tmp_path):
    custom_model = ag.models.Softmax(two_class_dataset.classes, **TINY_MODEL_OPTIONS)
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 9)
    custom_model.compile(
        keras.optimizers.SGD(schedule), metrics=[keras.metrics.MeanIoU(18), keras.metrics.binary_accuracy]
    )
    custom_model.optimizer.build(custom_model.trainable_variables)
    custom_model.save(tmp_path / "m.keras")
    assert isinstance(ag.models.load(tmp_path / "m.keras").optimizer, keras.optimizers.SGD)
