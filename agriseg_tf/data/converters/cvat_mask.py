"""CVAT's "Segmentation mask 1.1": colour masks in Pascal VOC's layout, with a `labelmap.txt`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from pathlib import Path

import cv2
import numpy as np

from agriseg_tf.classes import VOID, ClassEntry, ClassSet, assign_colors
from agriseg_tf.classes.colors import Color, to_color
from agriseg_tf.data.converters.writer import ConvertedFrame, FormatWriter

_BACKGROUND, _BLACK = "background", (0, 0, 0)


class CvatMaskWriter(FormatWriter[None]):
    """Writes RGB masks. CVAT's black `background` is void, unless a class has that name."""

    def __init__(self, directory: Path, classes: ClassSet) -> None:
        super().__init__(directory, _assign_unique_colors(classes))
        self._bgr_table = np.zeros((256, 1, 3), np.uint8)
        self._bgr_table[: len(classes), 0] = self.classes.colors[:, ::-1]
        self._bgr_table[VOID, 0] = self.classes.entries[-1].color[::-1]
        (directory / "SegmentationClass").mkdir()

    def get_image_directory(self, split: str) -> Path:
        return self.directory / "JPEGImages"

    def write_frame(self, frame: ConvertedFrame, mask: np.ndarray) -> None:
        _, content = cv2.imencode(".png", cv2.applyColorMap(mask, self._bgr_table))
        (self.directory / "SegmentationClass" / f"{frame.stem}.png").write_bytes(content.data)

    def write_index(self, frames: Sequence[tuple[ConvertedFrame, None]]) -> list[str]:
        lines, names, notes = ["# label:color_rgb:parts:actions"], set(), []
        # CVAT expects the background first.
        for entry in sorted(self.classes.entries, key=lambda entry: entry.color != _BLACK):
            # A colon separates fields, and "#" starts a comment.
            name = _BACKGROUND if entry.color == _BLACK else re.sub("^#|:", "_", entry.name)
            while name in names:
                name += "_"
            if entry.color != _BLACK and name != entry.name:
                notes.append(
                    f"Class '{entry.name}' is named '{name}' in labelmap.txt, which cannot store its name."
                )
            names.add(name)
            lines.append(f"{name}:{','.join(map(str, entry.color))}::")
        (self.directory / "labelmap.txt").write_text("\n".join([*lines, ""]), "utf-8")
        stems_by_split = defaultdict(list)
        for frame, _ in frames:
            stems_by_split[frame.split].append(frame.stem)
        list_directory = self.directory / "ImageSets" / "Segmentation"
        list_directory.mkdir(parents=True)
        for split, stems in stems_by_split.items():
            (list_directory / f"{split}.txt").write_text("\n".join([*stems, ""]), "utf-8")
        return notes


def _assign_unique_colors(classes: ClassSet) -> ClassSet:
    """Return one entry for each class, then one for void, with distinct colours. Only the background is black."""
    black_name = _BACKGROUND if _BACKGROUND in classes.names else "void"
    name_by_color, rows = {_BLACK: black_name}, list[tuple[int, str, Color | None]]()
    for class_id, name, color in zip(classes.ids, classes.names, map(to_color, classes.colors), strict=True):
        color = _BLACK if name == black_name else color
        rows.append((class_id, name, color if name_by_color.setdefault(color, name) == name else None))
    entries = assign_colors(rows, name_by_color)
    void_id = next(class_id for class_id in count(VOID) if class_id not in classes.ids)
    used_colors = {entry.color for entry in entries}
    void_color = next(color for level in count() if (color := (level,) * 3) not in used_colors)
    entries = [entry._replace(role=role) for entry, role in zip(entries, classes.roles, strict=True)]
    return ClassSet([*entries, ClassEntry(void_id, "void", to_color(void_color))])
