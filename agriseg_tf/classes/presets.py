"""Predefined class sets."""

from agriseg_tf.classes.class_set import ClassEntry, ClassSet
from agriseg_tf.classes.colors import FARM_COLORS, parse_color

# "swath" has no role: it is cut crop, which is neither standing crop nor safe to drive over.
_FARM_ROLES = {
    "person": "living",
    "tractor": "obstacle",
    "harvester": "obstacle",
    "implement": "obstacle",
    "moving object": "obstacle",
    "nonmoving object": "obstacle",
    "power pole": "obstacle",
    "fence/hedge": "obstacle",
    "tree/shrubbery": "obstacle",
    "public road": "drivable",
    "farm road": "drivable",
    "harvested untilled area": "drivable",
    "unharvested area": "crop",
    "tilled area": "drivable",
    "swath": None,
    "building": "obstacle",
    "water": "obstacle",
    "sky": "sky",
}

#: The 18 class groups of Houthooft's agricultural vehicle dataset, in the paper's order.
FARM = ClassSet(
    ClassEntry(class_id, name, parse_color(color), _FARM_ROLES[name])
    for class_id, (name, color) in enumerate(FARM_COLORS.items())
)
