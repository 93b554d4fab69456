"""The names of the JSON files that accompany a directory of frames. `data.frame_metadata` parses them."""

import re
from pathlib import Path

METADATA_FILE = "frames.json"
CAMERA_FILE = "camera.json"


def is_metadata_file(path: Path) -> bool:
    """Return whether `path` starts like agriseg's `frames.json`, rather than another tool's file of that name."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.read(200)
    return bool(re.match(rb'\W*(version"\s*:\s*[0-9]+\s*,\s*")?frames"\s*:\s*\{', header))
