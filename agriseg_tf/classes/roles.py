"""Class roles, which declare what a class means to a vehicle. A class without a role is not drivable."""

from collections.abc import Iterable

ROLES = "drivable", "crop", "living", "obstacle", "sky"

# A merged class takes the first of these roles that any of its members has.
_DOMINANT_ROLES = "living", "obstacle", "crop"


def merge_roles(roles: Iterable[str | None]) -> str | None:
    """Return the role of a class that merges several classes.

    The most cautious role wins, so the result is "drivable" or "sky" only if every member has that role.

    Args:
        roles: The role of each member, or None for a member without one.

    Returns:
        One of `ROLES`, or None.

    Example:
        >>> merge_roles(["obstacle", "living"]), merge_roles(["drivable", None])
        ('living', None)
    """
    distinct_roles = set(roles)
    if len(distinct_roles) == 1:
        return distinct_roles.pop()
    return next((role for role in _DOMINANT_ROLES if role in distinct_roles), None)
