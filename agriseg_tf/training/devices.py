"""Reporting a run's devices, because TensorFlow falls back to the CPU silently."""

import os
from pathlib import Path

import tensorflow as tf

from agriseg_tf.concurrency import get_cpu_count

# Files of NVIDIA's driver on Linux and under WSL.
_DRIVER_PATHS = Path("/dev/nvidiactl"), Path("/usr/lib/wsl/lib/libcuda.so.1")


def describe_devices(strategy: tf.distribute.Strategy) -> str:
    """Return a sentence that names the devices of `strategy`, with advice if an NVIDIA GPU is present but unusable."""
    replicas = f", with {strategy.num_replicas_in_sync} replicas" * (strategy.num_replicas_in_sync > 1)
    if gpus := tf.config.get_visible_devices("GPU"):
        name = tf.config.experimental.get_device_details(gpus[0]).get("device_name", gpus[0].name)
        return f"Device: the GPU ({name}){replicas}."
    description = f"Device: the CPU ({get_cpu_count()} core{'s' * (get_cpu_count() > 1)}){replicas}."
    is_hidden = tf.config.list_physical_devices("GPU") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not is_hidden and any(path.exists() for path in _DRIVER_PATHS):
        description += (
            " This machine has an NVIDIA GPU, but TensorFlow cannot use it. "
            "For its CUDA libraries, run `pip install '.[gpu]'` in the checkout."
        )
    return description
