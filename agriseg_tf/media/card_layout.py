"""The directory structures that cameras create on memory cards."""

import re
from pathlib import Path

# Matches DCIM/100GOPRO, DCIM/DJI_001, PRIVATE/AVCHD/BDMV/STREAM and similar path suffixes.
_CARD_DIRECTORY_PATTERN = re.compile(
    r"/(DCIM(/[0-9]{3}\w{5}|/DJI_[0-9]{3}|/Camera[0-9]*|/Movie)?|[0-9]{3}(GOPRO|MEDIA)"
    r"|(PRIVATE/)?((AVCHD/)?BDMV/STREAM|(M4ROOT|XDROOT)/CLIP))$",
    re.IGNORECASE,
)


def get_campaign_directory(file: Path) -> Path:
    """Return the nearest resolved ancestor of `file` that a camera did not create."""
    directory = file.absolute().parent.resolve()
    while match := _CARD_DIRECTORY_PATTERN.search(directory.as_posix()):
        directory = directory.parents[match[0].count("/") - 1]
    return directory
