"""Writing a report's files: the HTML page, the scores as JSON, and plots."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agriseg_tf import plot
from agriseg_tf.data.splits import sample_evenly
from agriseg_tf.evaluation.evaluator import Evaluation
from agriseg_tf.evaluation.html_report import render_html_report
from agriseg_tf.evaluation.thumbnails import ThumbnailRenderer
from agriseg_tf.io.json_files import write_json
from agriseg_tf.io.output_directory import OutputDirectory, open_output
from agriseg_tf.io.paths import PathLike
from agriseg_tf.io.text_files import write_text

HTML_FILE, _JSON_FILE = "report.html", "report.json"
_PLOT_FILES = "recall.png", "precision.png", "class_frequencies.png", "predictions.png"
REPORT_FILES = HTML_FILE, _JSON_FILE, *_PLOT_FILES
_FORMAT_VERSION = 1
_PLOTTED_FRAME_COUNT = 4


def save(report: Evaluation, output_directory: PathLike, *, overwrite: bool = False) -> None:
    """Write the files that `agriseg evaluate -o` writes.

    Args:
        report: The result of `evaluate` or `model.report`.
        output_directory: The directory, which is created if necessary.
        overwrite: Whether to replace an earlier report. No other file is ever replaced.

    Raises:
        UsageError: If a file that may not be replaced has one of the report's names.
    """
    with (
        open_report_directory(output_directory, overwrite) as output,
        output.replace_atomically(*REPORT_FILES) as staging_directory,
    ):
        write_report_files(report, staging_directory)


@contextmanager
def open_report_directory(output_directory: PathLike, overwrite: bool) -> Iterator[OutputDirectory]:
    """Lock `output_directory`, and raise `UsageError` immediately if `REPORT_FILES` may not be written there."""
    with open_output(output_directory, "evaluate", overwrite=overwrite) as output:
        output.check_replaceable(*REPORT_FILES)
        yield output


def write_report_files(report: Evaluation, directory: Path) -> None:
    """Write `REPORT_FILES` into `directory`, without checking what they replace."""
    write_text(directory / HTML_FILE, render_html_report(report))
    write_json(directory / _JSON_FILE, report.to_dict(), version=_FORMAT_VERSION)
    frame_indices = sample_evenly(range(report.frames), _PLOTTED_FRAME_COUNT)
    images, masks, labels = zip(
        *(ThumbnailRenderer(report, index).get_downscaled_arrays() for index in frame_indices), strict=True
    )
    figures = (
        plot.confusion(report, "recall"),
        plot.confusion(report, "precision"),
        plot.class_frequencies(report.data, report.split),
        plot.overlays(images, labels, report.classes, masks),
    )
    for name, figure in zip(_PLOT_FILES, figures, strict=True):
        plot.save(figure, directory / name)
