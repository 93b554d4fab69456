"""Migration of models stored before format version 3, which had no roles.

Those models identified people and animals by English class names. The migration records that once as the role
"living". It assigns no other role, so no class becomes drivable by its name.
"""

from collections.abc import Iterable
from typing import Any

from agriseg_tf.classes.class_set import ClassSet
from agriseg_tf.runtime.legacy_roles import is_living_name

_FIRST_VERSION_WITH_ROLES = 3


def read_stored_classes(config: Iterable[dict[str, Any]], version: int) -> ClassSet:
    """Create the classes of a stored model, migrating them if its format had no roles.

    Args:
        config: The "classes" entry of the model's config.
        version: The model's format version.

    Returns:
        The classes. Before version 3, each whose English name denotes people or animals has the role "living".

    Example:
        >>> config = ClassSet.from_names(["Farm workers", "pedestrian path"]).get_config()
        >>> read_stored_classes(config, 2).roles, read_stored_classes(config, 3).roles
        (('living', None), (None, None))
    """
    classes = ClassSet.from_config(config)
    if version >= _FIRST_VERSION_WITH_ROLES:
        return classes
    return classes.with_roles({name: "living" for name in classes.names if is_living_name(name)})
