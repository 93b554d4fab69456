"""Options, warnings, and which files an export may replace. The format writers are mocked, to skip conversion."""

import json

import keras
import numpy as np
import pytest

import agriseg_tf as ag
from agriseg_tf.errors import DataError, UsageError
from agriseg_tf.export import exporter, litert_file, onnx_file, runtime_bundle, saved_model, verification
from agriseg_tf.io.output_directory import open_output

pytestmark = pytest.mark.slow

RUNNER_FILES = set(runtime_bundle.FILES)


def create_model(classes, seed):
    keras.utils.set_random_seed(seed)
    return ag.models.Softmax(classes, backbone="fast", image_size=(32, 32), weights=None)


@pytest.fixture(scope="module")
def model(data, small_backbone):
    return create_model(data.classes, 0)


@pytest.fixture(scope="module")
def other_model(data, small_backbone):
    return create_model(data.classes, 1)


@pytest.fixture
def export_with_mocks(monkeypatch, images, tmp_path):
    def write_files(*paths):
        for path in paths:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("exported")

    def export_model(model, format, **options):
        for writer in onnx_file, litert_file, saved_model:
            monkeypatch.setattr(
                writer, "load_label_function", lambda _: lambda frame: model.predictor(frame[None])[0][0]
            )
            monkeypatch.setattr(writer, "REQUIRED_MODULES", (), raising=False)
        return model.export(tmp_path, format, samples=images[:1], verbose=False, **options)

    monkeypatch.setattr(verification, "_MAX_TIMED_CALLS", 1)
    for writer in onnx_file, litert_file:
        monkeypatch.setattr(writer, "write_model", lambda path, *_: write_files(path))
    monkeypatch.setattr(
        saved_model, "write_model", lambda directory, *_: write_files(directory / "saved_model.pb")
    )
    monkeypatch.setattr(
        runtime_bundle,
        "write_bundle",
        lambda directory, *_: write_files(*(directory / name for name in RUNNER_FILES)),
    )
    monkeypatch.setattr(exporter, "_verify_runner", lambda *_: None)
    return export_model


def list_visible_files(directory):
    names = (path.relative_to(directory).as_posix() for path in directory.rglob("*") if path.is_file())
    return {name for name in names if not name.startswith(".")}


def test_formats_of_one_model_share_a_directory_and_another_model_replaces_them(
    export_with_mocks, model, other_model, tmp_path, capsys
):
    (tmp_path / "notes.txt").write_text("user data")
    export_with_mocks(model, "onnx")
    export_with_mocks(model, "litert")
    export_with_mocks(model, "litert", overwrite=True)
    assert list_visible_files(tmp_path) == {
        "notes.txt",
        "classes.json",
        "model.onnx",
        "model.tflite",
        *RUNNER_FILES,
    }
    for exported_model in model, other_model:
        with pytest.raises(UsageError, match="overwrite"):
            export_with_mocks(exported_model, "litert")
    export_with_mocks(other_model, "litert", overwrite=True)
    assert f"Removed {tmp_path / 'model.onnx'}" in capsys.readouterr().err
    assert list_visible_files(tmp_path) == {"notes.txt", "classes.json", "model.tflite"}


def test_bytecode_cache_of_the_runner_does_not_block_overwrite(
    export_with_mocks, model, other_model, tmp_path
):
    first_digest = export_with_mocks(model, "onnx").path.with_name("classes.json").read_text()
    (tmp_path / "agriseg_runtime/__pycache__").mkdir()
    (tmp_path / "agriseg_runtime/__pycache__/base.cpython-38.pyc").touch()
    export_with_mocks(other_model, "onnx", overwrite=True)
    assert (tmp_path / "classes.json").read_text() != first_digest


@pytest.mark.parametrize(
    "name", ["model.onnx", "model.tflite", "segmenter.py", "classes.json", "1/saved_model.pb"]
)
def test_user_files_are_never_replaced(export_with_mocks, model, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(UsageError, match="did not write"):
        export_with_mocks(model, "savedmodel" if "/" in name else "onnx", overwrite=True)
    assert list_visible_files(tmp_path) == {name} and (tmp_path / name).read_text() == "{}"


def test_directory_is_locked_while_the_version_is_chosen(
    export_with_mocks, model, tmp_path, monkeypatch, capsys
):
    get_version_directory = saved_model.get_version_directory

    def get_version_directory_under_contention(*arguments):
        with pytest.raises(UsageError), open_output(tmp_path, "export", wait=False):
            pass
        return get_version_directory(*arguments)

    monkeypatch.setattr(saved_model, "get_version_directory", get_version_directory_under_contention)
    assert [export_with_mocks(model, "savedmodel").path.name for _ in range(2)] == ["1", "2"]
    export_with_mocks(model, "savedmodel", overwrite=True)
    assert "will not load version 2 again" in capsys.readouterr().err


def test_failed_verification_replaces_nothing(export_with_mocks, model, other_model, tmp_path, monkeypatch):
    export_with_mocks(model, "litert")
    expected_metadata = (tmp_path / "classes.json").read_text()
    monkeypatch.setattr(onnx_file, "load_label_function", lambda _: lambda frame: frame[..., 0] % 2)
    with pytest.raises(DataError, match="Nothing was written"):
        other_model.export(tmp_path, "onnx", overwrite=True)
    assert list_visible_files(tmp_path) == {"classes.json", "model.tflite"}
    assert (tmp_path / "classes.json").read_text() == expected_metadata


@pytest.mark.parametrize("roles", [("living", "drivable"), (None, "drivable")])
def test_roles_are_exported_and_a_missing_living_class_is_reported(
    export_with_mocks, tmp_path, capsys, roles
):
    export_with_mocks(
        create_model(ag.classes.ClassSet.from_names(["Mensch", "pedestrian path"], roles), 0), "litert"
    )
    entries = json.loads((tmp_path / "classes.json").read_text())["classes"]
    assert tuple(entry["role"] for entry in entries) == roles
    assert ("No class has the role 'living'" in capsys.readouterr().err) == ("living" not in roles)


def test_never_predicted_warning_is_repeated(export_with_mocks, model, monkeypatch, capsys):
    export_with_mocks(model, "savedmodel")
    assert "never predicts" not in capsys.readouterr().err
    monkeypatch.setattr(model, "never_predicted", ("person",))
    export_with_mocks(model, "savedmodel")
    assert "Warning: This model never predicts person" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "coreml"}, "savedmodel, onnx, litert"),
        ({"format": "onnx", "solver": "op"}, "needs a SavedModel"),
        ({"precision": "int4"}, "float32, int8"),
        ({"precision": "int8"}, "needs `format='onnx'`"),
        ({"precision": "int8", "format": "onnx"}, "real frames"),
        ({"image_size": (5000, 5000)}, "`image_size` is 5000x5000"),
        ({"size": (64, 64)}, "any size"),
        ({"min_agreement": 99.5}, "from 0 to 1"),
        ({"samples": np.zeros((2, 8, 8, 3))}, "uint8"),
        ({"samples": "missing"}, "directory of images"),
    ],
)
def test_invalid_options_are_named(model, tmp_path, options, message):
    with pytest.raises((UsageError, DataError), match=message):
        model.export(tmp_path, **options)


def test_missing_extra_is_named(model, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_file, "REQUIRED_MODULES", ("not_installed",))
    with pytest.raises(ImportError, match=r"needs not_installed: pip install '\.\[onnx\]'"):
        model.export(tmp_path, "onnx")
