"""The subprocesses of test_distributed.py: `python -m tests.helpers.cluster ROLE ...`."""

import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

# Batches of three give two replicas unequal parts.
OPTIONS = ["--backbone=fast", "--weights=none", "--image-size=64x64", "--batch-size=3", "--epochs=3"]

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def train(*arguments):
    """Run `agriseg train` with the small preset, and the teacher and footage next to the dataset."""
    from agriseg_cli.main import main
    from agriseg_tf.models import BACKBONES
    from tests.helpers.small_network import Small

    BACKBONES["fast"] = Small
    directory = Path(arguments[0]).parent
    teacher_options = f"--teacher={directory}/teacher.keras", f"--footage={directory}/footage"
    return main(["train", *arguments, *OPTIONS, *teacher_options])


def train_muon_kernel(strategy):
    """Return a kernel after two Muon steps whose gradients sum to the same under any strategy."""
    import keras
    import numpy as np
    import tensorflow as tf

    from agriseg_tf.models.optimizers import AnnealedMuon

    gradient = (
        np.float32(np.random.default_rng(0).normal(size=(1, 1, 16, 16))) / strategy.num_replicas_in_sync
    )
    with strategy.scope():
        kernel, optimizer = keras.Variable(np.zeros_like(gradient)), AnnealedMuon(0.1)
        optimizer.build([kernel])
    apply_step = tf.function(lambda: strategy.run(lambda: optimizer.apply([tf.constant(gradient)], [kernel])))
    apply_step()
    apply_step()
    return kernel.numpy()


def run_mirrored(directory):
    import keras
    import numpy as np
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    import agriseg_tf as ag

    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        assert train(f"{directory}/data", "-o", f"{directory}/mirrored") == 0
        model = ag.models.load(f"{directory}/mirrored/last.keras")
        model.compile(optimizer="adam", metrics=["accuracy", keras.metrics.MeanIoU(len(model.classes))])
    frames = ag.data.load(f"{directory}/data").frames("train")[:3]
    images, masks = (
        np.stack([frame.image() for frame in frames]),
        np.stack([frame.mask() for frame in frames]),
    )
    labels = model.predict(images, batch_size=2, verbose=0)
    history = model.fit(images, masks, batch_size=2, verbose=0).history
    np.savez(f"{directory}/arrays.npz", labels=labels, muon_kernel=train_muon_kernel(strategy), **history)


def run_worker(*arguments):
    if os.environ.get("KILL_IN_EPOCH"):
        from agriseg_tf.training.callbacks import ProgressBarCallback

        def kill_process(self, batch, logs=None):
            if self._title.startswith(f"Epoch {os.environ['KILL_IN_EPOCH']}/"):
                os.kill(os.getpid(), signal.SIGKILL)

        ProgressBarCallback.on_train_batch_end = kill_process
    return train(*arguments)


def run_workers(directory):
    """Run two workers and kill the second, then run both again with --resume."""
    # Workers listen on every interface, whatever TF_CONFIG says.
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run this under `unshare -rn`"
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))

    def start_workers(ports, outputs, options, second_environment):
        processes = []
        for index, environment in enumerate([{}, second_environment]):
            cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            command = ["worker", f"{directory}/data", "-o", f"{directory}/{outputs[index]}", *options]
            processes.append(
                subprocess.Popen(
                    [sys.executable, "-m", "tests.helpers.cluster", *command],
                    env=os.environ | environment | {"TF_CONFIG": config},
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    text=True,
                )
            )
        try:
            return [
                {"output": process.communicate(timeout=240)[0], "status": process.returncode}
                for process in processes
            ]
        finally:
            for process in processes:
                process.kill()

    killed = start_workers((20001, 20002), ("cluster", "second"), [], {"KILL_IN_EPOCH": "3"})
    resumed = start_workers((20003, 20004), ("cluster", "cluster"), ["--resume"], {})
    Path(directory, "workers.json").write_text(json.dumps({"killed": killed, "resumed": resumed}))


if __name__ == "__main__":
    sys.exit(
        {"mirrored": run_mirrored, "worker": run_worker, "workers": run_workers}[sys.argv[1]](*sys.argv[2:])
    )
