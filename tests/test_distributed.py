"""Training on several devices and workers equals training on one device."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import agriseg_tf as ag
from agriseg_tf.distributed import get_default_strategy
from agriseg_tf.errors import UsageError
from agriseg_tf.models import BACKBONES
from agriseg_tf.training import RunFolder
from tests.helpers import cluster
from tests.helpers.small_network import Small


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Contains `data` and the run `single_device`. The last validation batch leaves a replica with no frames."""
    directory = tmp_path_factory.mktemp("distribution")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AGRISEG_CACHE", str(directory / "cache"))
        patch.setitem(BACKBONES, "fast", Small)
        ag.data.synthetic(6, 5, 1, size=(64, 64)).save(directory / "data")
        for number, frame in enumerate(ag.data.synthetic(3, 1, 1, size=(64, 64), seed=1).frames("train")):
            ag.data.write_image(directory / "footage" / f"{number}.png", frame.image())
        classes = ag.data.load(directory / "data").classes
        teacher = ag.models.Softmax(classes, backbone="fast", image_size=(64, 64), weights=None)
        teacher.save(directory / "teacher.keras")
        assert cluster.train(str(directory / "data"), "-o", str(directory / "single_device")) == 0
        yield directory


def run_cluster_process(role, directory, *wrapper):
    command = [*wrapper, sys.executable, "-m", "tests.helpers.cluster", role, str(directory)]
    process = subprocess.run(
        command, cwd=Path(__file__).parent.parent, capture_output=True, text=True, timeout=560
    )
    assert process.returncode == 0, process.stderr[-4000:]


def assert_same_training(directory, name):
    actual_run, expected_run = RunFolder(directory / name), RunFolder(directory / "single_device")
    for actual, expected in zip(
        *(ag.models.load(run.last).get_weights() for run in (actual_run, expected_run)), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=2e-4)
    for actual, expected in zip(actual_run.history(), expected_run.history(), strict=True):
        assert actual | {"seconds": 0} == pytest.approx(expected | {"seconds": 0}, abs=1e-3)


@pytest.mark.slow
def test_two_devices_match_one_device(directory):
    run_cluster_process("mirrored", directory)
    assert_same_training(directory, "mirrored")

    arrays = np.load(directory / "arrays.npz")
    images = np.stack([frame.image() for frame in ag.data.load(directory / "data").frames("train")[:3]])
    expected = ag.models.load(directory / "mirrored" / "last.keras").predict_on_batch(images)
    assert np.mean(arrays["labels"] == expected) > 0.999
    assert np.isfinite(arrays["loss"]).all()
    expected_kernel = cluster.train_muon_kernel(get_default_strategy())
    assert expected_kernel.any()
    np.testing.assert_allclose(arrays["muon_kernel"], expected_kernel, atol=1e-5)


@pytest.mark.slow
def test_two_workers_match_one_device_after_kill_and_resume(directory):
    if (
        not shutil.which("unshare")
        or subprocess.run(["unshare", "-rn", "true"], capture_output=True).returncode
    ):
        pytest.skip("workers listen on every interface, so they run only in a network namespace of their own")
    run_cluster_process("workers", directory, "unshare", "-rn")
    runs = json.loads((directory / "workers.json").read_text())

    chief, killed_worker = runs["killed"]
    assert (chief["status"], killed_worker["status"]) == (1, -9), chief["output"]
    assert "--resume" in chief["output"] and "Traceback" not in chief["output"]
    assert not (directory / "second").exists()
    for worker in runs["resumed"]:
        assert worker["status"] == 0 and "2 done" in worker["output"], worker["output"]
    assert len(list((directory / "cluster" / "logs" / "train").iterdir())) == 2
    assert_same_training(directory, "cluster")


def test_invalid_tf_config_is_rejected(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", "worker 0")
    with pytest.raises(UsageError, match="TF_CONFIG"):
        get_default_strategy()
