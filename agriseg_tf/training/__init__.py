"""Training into a run directory that can be resumed after the process is killed."""

from agriseg_tf.training.run_directory import RunFolder
from agriseg_tf.training.settings import Settings
from agriseg_tf.training.trainer import train

__all__ = ["RunFolder", "Settings", "train"]
