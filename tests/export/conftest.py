import os
import subprocess
import sys

import numpy as np
import pytest

import agriseg_tf as ag
from agriseg_tf.models import BACKBONES
from tests.helpers.small_network import Small


@pytest.fixture(scope="module", autouse=True)
def small_backbone():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(BACKBONES, "fast", Small)
        yield


@pytest.fixture(scope="session")
def data():
    return ag.data.synthetic(12, 3, 2, size=(96, 128))


@pytest.fixture(scope="session")
def images(data):
    return np.stack([frame.image() for frame in data.frames("test")])


@pytest.fixture(scope="session")
def run_directory(data, tmp_path_factory):
    """A run with a deep SSVM whose unaries are trained and whose pairwise terms change some labels."""
    run = ag.training.RunFolder(tmp_path_factory.mktemp("run"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(BACKBONES, "fast", Small)
        patch.setenv("AGRISEG_CACHE", str(tmp_path_factory.mktemp("cache")))
        # The softmax model trains in a fraction of the time.
        settings = ag.training.Settings("softmax", "fast", 30, image_size=(96, 128), weights="none")
        softmax_model = ag.models.load(ag.training.train(data, run.path, settings).best)
        model = ag.models.DeepSSVM(data.classes, backbone="fast", image_size=(96, 128), weights=None)
        model.inherit(softmax_model)
        model.optimizer.build(model.trainable_variables)
        model.save(run.best)
    return run.path


@pytest.fixture(scope="module")
def model(run_directory, small_backbone):
    return ag.models.load(run_directory)


@pytest.fixture(scope="session")
def run_isolated(tmp_path_factory):
    """A function that runs a command in a process that cannot import this package, and returns its output."""
    directory = tmp_path_factory.mktemp("isolated")
    (directory / "agriseg_tf.py").write_text("raise ImportError('not installed here')")

    def run_command(*command):
        process = subprocess.run(
            [sys.executable if argument == "python" else str(argument) for argument in command],
            cwd=directory,
            env=os.environ | {"PYTHONPATH": str(directory), "ORT_DISABLE_TELEMETRY": "1"},
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert process.returncode == 0, process.stderr[-3000:]
        return process.stdout + process.stderr

    return run_command
