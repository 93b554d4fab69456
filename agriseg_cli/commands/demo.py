"""Train a deep SSVM on synthetic farm scenes.

It starts from a bundled model, so nothing is downloaded.
"""

import argparse

from agriseg_cli import arguments
from agriseg_cli.startup import start_tensorflow

_DATA_DIRECTORY, _HISTORY_PLOT = "data", "history.png"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_output(parser, "DIR", "default: agriseg-demo", required=False, default="agriseg-demo")


def run(args: argparse.Namespace) -> None:
    start_tensorflow()
    from agriseg_tf import evaluation, models, plot
    from agriseg_tf.data import synthetic
    from agriseg_tf.io.output_directory import open_output
    from agriseg_tf.training import Settings
    from agriseg_tf.training.run_writer import RunWriter
    from agriseg_tf.training.trainer import run_training

    result_names = _DATA_DIRECTORY, _HISTORY_PLOT, *evaluation.REPORT_FILES
    with open_output(args.output, "demo", overwrite=args.overwrite, wait=False) as output:
        writer, data = RunWriter(output, replaces=result_names), synthetic()
        run_directory = writer.run
        run_training(
            run_directory,
            writer,
            data,
            Settings(init="offroad", image_size=data.get_most_common_size(), epochs=12),
        )
        report = evaluation.evaluate(models.load(run_directory.best), data, "test")
        report.model_name = "The demo's model"
        with output.replace_atomically(*result_names) as staging_directory:
            data.save(staging_directory / _DATA_DIRECTORY)
            evaluation.write_report_files(report, staging_directory)
            plot.save(plot.history(run_directory.history()), staging_directory / _HISTORY_PLOT)
    print(report)
    print("\nThese scenes are synthetic, so the scores do not indicate accuracy on real fields.")
    print(f"Model:     {run_directory.best}")
    print(
        f"Report:    {args.output / evaluation.report_writer.HTML_FILE}, with its figures as PNG files beside it"
    )
    print(f"Dataset:   {args.output / _DATA_DIRECTORY}, an example of the dataset layout")
