"""The report of a finished export."""

from dataclasses import dataclass
from pathlib import Path

from agriseg_tf.concurrency import get_cpu_count
from agriseg_tf.export.label_comparison import AccuracyLoss, AgreementStats
from agriseg_tf.export.runtime_bundle import ENTRY_POINT_FILE
from agriseg_tf.export.verification import VerificationResult


@dataclass(frozen=True)
class ExportResult:
    """What `export` wrote, and the result of its verification. Its `repr` is the report that the command prints.

    Attributes:
        path: The SavedModel's version directory, or the model file.
        size: The only (height, width) that it takes, or None if it takes any.
        undistorts: Whether it takes raw frames and corrects the lens.
        agreement: Its labels compared with those of `predict`.
        loss: The accuracy that it loses against `predict`.
        milliseconds: Its median time per frame on this machine.
        runner: The same three results for an ONNX export's `segmenter.py`.
        frame_count: The number of frames that it was verified on.
        synthetic: Whether those were synthetic, for lack of real ones.
    """

    path: Path
    size: tuple[int, int] | None
    undistorts: bool
    agreement: AgreementStats
    loss: AccuracyLoss
    milliseconds: float
    runner: VerificationResult | None
    frame_count: int
    synthetic: bool

    def __repr__(self) -> str:
        size = "any size" if self.size is None else f"{self.size[0]}x{self.size[1]} (height x width)"
        frames = f"{self.frame_count} {'synthetic ' * self.synthetic}frame{'s' * (self.frame_count > 1)}"
        cores = f"{get_cpu_count()} core{'s' * (get_cpu_count() > 1)}"
        lines = [
            f"{self.agreement}\n",
            f"Wrote {self.path}. It takes {'raw frames, which it undistorts,' if self.undistorts else 'frames'} "
            f"of {size}.",
            f"Reloaded and compared with predict on {frames}, on {cores}:",
            f"  {self.path.name}: {_format_result(VerificationResult(self.agreement, self.loss, self.milliseconds))}",
        ]
        if self.runner:
            lines.append(
                f"  {ENTRY_POINT_FILE}, for any size and with temporal smoothing: {_format_result(self.runner)}"
            )
        return "\n".join(lines)


def _format_result(result: VerificationResult) -> str:
    return (
        f"{result.milliseconds:.1f} ms a frame, {100 * result.agreement.pixels:.2f}% of labels equal, "
        f"mIoU {-result.loss.mean_iou:+z.2f}, living pixels {-result.loss.living_recall:+z.2f}%."
    )
