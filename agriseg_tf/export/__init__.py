"""Exporting models to files that run without this package: SavedModel, ONNX and LiteRT."""

from agriseg_tf.export.exporter import FORMATS, export
from agriseg_tf.export.label_comparison import AgreementStats
from agriseg_tf.export.result import ExportResult

__all__ = ["FORMATS", "AgreementStats", "ExportResult", "export"]
