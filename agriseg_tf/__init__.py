"""Semantic segmentation for farm vehicles, around a deep structural SVM.

Importing the package registers its models with Keras, so `keras.saving.load_model` opens them.
"""

import importlib
import os
from types import ModuleType

from agriseg_tf.concurrency import limit_threads_to_quota
from agriseg_tf.io.log import configure_logger

__version__ = "0.3.0"

_MODULES = (
    "backbones",
    "callbacks",
    "camera",
    "capture",
    "classes",
    "data",
    "errors",
    "evaluation",
    "export",
    "inference",
    "labeling",
    "layers",
    "losses",
    "mapping",
    "metrics",
    "models",
    "ops",
    "plot",
    "prediction",
    "teaching",
    "training",
)


def __getattr__(name: str) -> ModuleType:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return [*_MODULES, "__version__"]


limit_threads_to_quota()
configure_logger()
# By default TensorFlow reserves nearly all GPU memory at once, which leaves none for a second process.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
# The command line sets this, so that commands with no model do not wait for TensorFlow.
if not os.environ.get("AGRISEG_LAZY_IMPORT"):
    importlib.import_module(f"{__name__}.models")
