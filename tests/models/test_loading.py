"""Options and migrations of `models.load`."""

import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import agriseg_tf as ag
from agriseg_tf.errors import DataError, UsageError
from tests.helpers.small_network import Small


@pytest.fixture
def model(scenes, monkeypatch):
    monkeypatch.setitem(ag.models.BACKBONES, "fast", Small)
    return ag.models.Softmax(scenes.classes, backbone="fast", image_size=(64, 64), weights=None)


def test_image_size_overrides_the_stored_size_and_keeps_the_attributes(model, tmp_path):
    model.temperature, model.never_predicted = 1.5, ("person",)
    model.set_class_bias({"person": 50.0})
    model.save(tmp_path / "model.keras")
    loaded = ag.models.load(tmp_path, image_size=(100, 130))
    assert (loaded.image_size, loaded.temperature, loaded.never_predicted) == ((96, 128), 1.5, ("person",))
    unary = loaded(np.zeros((1, 20, 20, 3), np.uint8))["unary"].numpy()
    assert unary.shape[1:3] == (24, 32) and (unary.argmin(-1) == model.classes.names.index("person")).all()
    with pytest.raises(UsageError, match="0x64"):
        model.with_image_size((0, 64))


def test_version_2_run_takes_never_predicted_from_its_history(model, tmp_path):
    model.save(tmp_path / "current.keras")
    with (
        zipfile.ZipFile(tmp_path / "current.keras") as source,
        zipfile.ZipFile(tmp_path / "model.keras", "w") as target,
    ):
        config = json.loads(source.read("config.json"))
        config["config"]["version"] = 2
        del config["config"]["never_predicted"]
        for name in source.namelist():
            target.writestr(name, json.dumps(config) if name == "config.json" else source.read(name))
    assert ag.models.load(tmp_path).never_predicted == ()
    history = {"version": 2, "best": 2, "never_predicted": {"2": ["person"], "3": ["sky"]}, "epochs": []}
    (tmp_path / "history.json").write_text(json.dumps(history))
    assert ag.models.load(tmp_path).never_predicted == ("person",)


@pytest.mark.parametrize("change", [{"temperature": 0}, {"trained_on": 3}, {"weights": "other/model"}])
def test_invalid_stored_value_is_rejected_by_name(model, change):
    with pytest.raises(DataError, match=next(iter(change))):
        type(model).from_config(model.get_config() | change)


@pytest.mark.parametrize(
    ("setting", "expected"), [({}, "true"), ({"TF_FORCE_GPU_ALLOW_GROWTH": "false"}, "false")]
)
def test_import_enables_gpu_memory_growth_unless_the_user_set_it(setting, expected):
    environment = {name: value for name, value in os.environ.items() if name != "TF_FORCE_GPU_ALLOW_GROWTH"}
    code = "import os, agriseg_tf; print(os.environ['TF_FORCE_GPU_ALLOW_GROWTH'])"
    environment |= setting | {"AGRISEG_LAZY_IMPORT": "1"}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=environment, text=True).strip() == expected
    )
