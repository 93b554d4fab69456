"""Class sets: the names, colours, roles and file ids behind the class indices that tensors hold."""

from agriseg_tf.classes.class_set import (
    MAX_CLASSES,
    MAX_FILE_BYTES,
    MAX_ID,
    VOID,
    ClassEntry,
    ClassSet,
    append_class,
    assign_colors,
)
from agriseg_tf.classes.presets import FARM
from agriseg_tf.classes.roles import ROLES, merge_roles

__all__ = [
    "FARM",
    "MAX_CLASSES",
    "MAX_FILE_BYTES",
    "MAX_ID",
    "ROLES",
    "VOID",
    "ClassEntry",
    "ClassSet",
    "append_class",
    "assign_colors",
    "merge_roles",
]
