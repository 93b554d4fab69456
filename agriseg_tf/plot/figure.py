"""Figures that need no display and do not use pyplot's global state."""

import io

import matplotlib.figure

from agriseg_tf.io.atomic_write import write_atomically
from agriseg_tf.io.paths import PathLike


class Figure(matplotlib.figure.Figure):
    """A Matplotlib figure of `width` by `height` inches with a constrained layout, which notebooks display."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__(figsize=(width, height), dpi=110, layout="constrained")

    def _repr_png_(self) -> bytes:
        png_file = io.BytesIO()
        self.savefig(png_file, format="png")
        return png_file.getvalue()


def save(figure: matplotlib.figure.Figure, path: PathLike) -> None:
    """Write a figure atomically.

    Args:
        figure: Any Matplotlib figure.
        path: The file to create or replace. Its extension selects the format.
    """
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path)


def escape_mathtext(text: str) -> str:
    """Escape dollar signs, between which Matplotlib would parse a user's text as mathematics."""
    return text.replace("$", r"\$")
