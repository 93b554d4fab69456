"""Recognizing predictions, overlays and report images by the manifests of their output directories."""

import os
from pathlib import Path

from agriseg_tf.io.manifest import MANIFEST_PATH, OutputManifest

SKIP_REASON = "predictions, overlays or reports that agriseg wrote"


class DerivedFileIndex:
    """Supports `path in index`, and reads each manifest once.

    A listed file stays derived if it is edited, since a corrected label map is still not a camera image.
    """

    def __init__(self) -> None:
        self._names_by_directory: dict[Path, list[tuple[str, set[str]]]] = {}

    def __contains__(self, path: Path) -> bool:
        path = path.resolve() if path.is_symlink() else path
        return any(prefix + path.name in names for prefix, names in self._get_listed_names(path.parent))

    def _get_listed_names(self, directory: Path) -> list[tuple[str, set[str]]]:
        """For each manifest at or above `directory`, return the prefix of its files and the derived names."""
        if directory not in self._names_by_directory:
            resolved, manifests = directory.resolve(), []
            if resolved != directory:
                manifests = self._get_listed_names(resolved)
            else:
                if directory.parent != directory:
                    inherited = self._get_listed_names(directory.parent)
                    manifests = [(f"{prefix}{directory.name}/", names) for prefix, names in inherited]
                if os.access(directory / MANIFEST_PATH, os.R_OK):
                    manifests.append(("", _read_derived_names(directory)))
            self._names_by_directory[directory] = manifests
        return self._names_by_directory[directory]


def _read_derived_names(directory: Path) -> set[str]:
    # `demo` writes its report at the top level, and a dataset of ordinary images in a subdirectory.
    return {
        name
        for name, [*_, (command, _digest)] in OutputManifest(directory).entries.items()
        if command in ("predict", "evaluate") or (command == "demo" and "/" not in name)
    }
