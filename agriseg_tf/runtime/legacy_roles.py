"""Only for migrating models and exports that predate roles: the English names of people and animals."""

import re

_LIVING_NOUN = r"(?:person|people|pedestrian|human|worker|child|children|cyclist|rider|animal)s?"
# In "pedestrian path" a second noun is the head of the name. These words only qualify the first noun.
_QUALIFIER = (
    r"(?!crossing|building|housing|parking|bedding|fencing|feed|shed)[a-z]+(?:ing|ed)"
    r"|and|or|on|in|at|with|without|near|far|small|large|adult|other|group|body|part|upright|prone"
)
_LIVING_NAME = re.compile(rf"{_LIVING_NOUN}(?![a-z])(?![ _-]+(?!(?:{_QUALIFIER})(?![a-z]))[a-z])")


def is_living_name(name: str) -> bool:
    """Return whether a class name denotes people or animals."""
    return bool(_LIVING_NAME.search(re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))
