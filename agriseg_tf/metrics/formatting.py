"""The summary of a report, for a terminal or a notebook."""

import html
import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from agriseg_tf.metrics.object_metrics import OBJECT_SIZES

if TYPE_CHECKING:
    from agriseg_tf.metrics.report import ModelComparison, Report

#: A paragraph, or the rows of a table with its header first.
TextBlock = str | list[list[str]]

_COLUMNS = {"precision": "precision", "recall": "recall", "boundary_f": "boundary F"}
_MAX_LISTED_RECORDINGS = 10
_MAX_LISTED_SUSPECTS = 5


def build_blocks(report: Report) -> Iterator[TextBlock]:
    """Yield the paragraphs and tables that summarise `report`."""
    yield _build_class_table(report)
    yield (
        f"{report.frames} {report.split + ' ' if report.split else ''}frames: mIoU {_format_percent(report.mean_iou)}, "
        f"pixel accuracy {_format_percent(report.pixel_accuracy)}, {report.false_specks:.1f} false specks per frame. "
        "The last three columns count objects found."
    )
    if len(report.by_recording) > 1:
        yield _build_recording_table(report)
    if report.against:
        yield f"Compared with the baseline {report.against.name}:"
        yield _build_comparison_table(report.against)
    if report.weak_model_warning:
        yield report.weak_model_warning
    if listed := report.suspects[:_MAX_LISTED_SUSPECTS]:
        lines = (f"  {frame.name}: {frame.cause.reason}" for frame in listed if frame.cause)
        title = f"Suspect masks: {len(report.suspects)}." + " The most likely:" * (listed != report.suspects)
        yield "\n".join([title, *lines])
    if report.notes:
        yield "\n".join(report.notes)


def _build_class_table(report: Report) -> TextBlock:
    def format_row(
        name: str, iou: float, interval: np.ndarray, other_scores: Iterable[float], objects: np.ndarray
    ) -> list[str]:
        found = (f"{found}/{total}" if total else "–" for total, found in objects)
        return [
            name,
            _format_percent(iou),
            _format_interval(interval),
            *map(_format_percent, other_scores),
            *found,
        ]

    scores = np.transpose([report.per_class[column] for column in _COLUMNS])
    means = report.mean_precision, report.mean_recall, report.boundary_f
    return [
        ["class", "IoU", "95% interval", *_COLUMNS.values(), *OBJECT_SIZES],
        *map(
            format_row,
            report.classes.names,
            report.per_class["iou"],
            report.iou_intervals,
            scores,
            report.objects,
        ),
        format_row("mean", report.mean_iou, report.mean_iou_interval, means, report.objects.sum(0)),
    ]


def _build_recording_table(report: Report) -> TextBlock:
    scored = [item for item in report.by_recording.items() if not math.isnan(item[1].mean_iou)]
    worst = sorted(scored, key=lambda item: item[1].mean_iou)[:_MAX_LISTED_RECORDINGS]
    title = "recording" if len(worst) == len(scored) else f"worst of {len(scored)} recordings"
    rows = [[title, "frames", "mIoU", "95% interval", "worst class"]]
    for name, scores in worst:
        worst_class = int(np.nanargmin(scores.iou))
        cells = (
            str(scores.frames),
            _format_percent(scores.mean_iou),
            _format_interval(scores.mean_iou_interval),
        )
        rows.append(
            [name, *cells, f"{report.classes.names[worst_class]} {_format_percent(scores.iou[worst_class])}"]
        )
    return rows


def _build_comparison_table(against: ModelComparison) -> TextBlock:
    rows = [["class", "IoU", "baseline IoU", "change", "95% interval", "verdict"]]
    for name, difference in zip(
        [*against.other.classes.names, "mean"], [*against.by_class, against.mean], strict=True
    ):
        if difference.verdict:
            scores = (
                _format_percent(difference.iou),
                _format_percent(difference.other_iou),
                _format_percent(difference.change, "+"),
            )
            rows.append([name, *scores, _format_interval(difference.interval, "+"), difference.verdict])
    return rows


def _format_percent(score: float, sign: str = "") -> str:
    return "–" if math.isnan(score) else f"{100 * score:{sign}.1f}"


def _format_interval(interval: np.ndarray, sign: str = "") -> str:
    return (
        "–" if np.isnan(interval).any() else " to ".join(_format_percent(limit, sign) for limit in interval)
    )


def format_text(blocks: Iterable[TextBlock]) -> str:
    """Format blocks as plain text with aligned columns."""

    def format_table(rows: list[list[str]]) -> str:
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
        )

    text = "\n\n".join(
        text_block if isinstance(text_block, str) else format_table(text_block) for text_block in blocks
    )
    # A file name may contain control characters, which a terminal would interpret.
    return "".join(c if c.isprintable() or c in "\n" else "?" for c in text)


def format_html(blocks: Iterable[TextBlock]) -> str:
    """Format blocks as HTML for a notebook."""

    def format_html_row(cells: list[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    def format_block(text_block: TextBlock) -> str:
        if isinstance(text_block, str):
            return f'<p style="white-space: pre-wrap">{html.escape(text_block)}</p>'
        body = "".join(format_html_row(cells, "td") for cells in text_block[1:])
        return f"<table><thead>{format_html_row(text_block[0], 'th')}</thead><tbody>{body}</tbody></table>"

    # These CSS classes stop a notebook from parsing dollar signs in names as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(format_block, blocks))}</div>'
