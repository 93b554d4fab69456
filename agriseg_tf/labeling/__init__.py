"""The labeling tool: web pages on 127.0.0.1 that propose labels, ask questions and save masks into a dataset."""

from agriseg_tf.labeling.annotation_store import AnnotationStore
from agriseg_tf.labeling.server import LabelServer

__all__ = ["AnnotationStore", "LabelServer"]
