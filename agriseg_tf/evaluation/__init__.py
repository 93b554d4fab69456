"""Evaluation of a model on a dataset, and the files of its report."""

from agriseg_tf.evaluation.evaluator import Evaluation, evaluate
from agriseg_tf.evaluation.report_writer import REPORT_FILES, open_report_directory, save, write_report_files

__all__ = ["REPORT_FILES", "Evaluation", "evaluate", "open_report_directory", "save", "write_report_files"]
