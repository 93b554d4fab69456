"""Score a model on a dataset, and find where it fails and which masks are incorrect.

With -o, DIR/report.html shows the scores by class and recording, the worst frames, missed and false-positive
objects, and suspect masks. Frames that the model was trained on are excluded, except with --split train.
"""

import argparse
import json
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from agriseg_cli import arguments
from agriseg_cli.startup import open_model, start_tensorflow

if TYPE_CHECKING:
    from agriseg_tf.data import Dataset
    from agriseg_tf.evaluation import Evaluation
    from agriseg_tf.models import SegmentationModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    arguments.add_data(parser)
    parser.add_argument("--split", choices=("train", "val", "test"), help="default: test, or else val")
    parser.add_argument(
        "--image-size",
        metavar="HxW",
        type=arguments.parse_size,
        help="run MODEL at this working size; scores are still computed at the masks' size",
    )
    parser.add_argument(
        "--against",
        metavar="MODEL",
        help="a baseline model to compare with; --image-size and --bias do not affect it",
    )
    parser.add_argument(
        "--mapping",
        metavar="FILE",
        type=Path,
        help="a CSV of source,group that matches classes whose names differ",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, with scores as fractions")
    arguments.add_bias(parser)
    undistortion = parser.add_mutually_exclusive_group()
    undistortion.add_argument(
        "--corrected",
        action="store_true",
        default=None,
        help="the frames are already undistorted for the model's camera",
    )
    undistortion.add_argument(
        "--raw",
        action="store_false",
        default=None,
        dest="corrected",
        help="frames without metadata are not undistorted",
    )
    arguments.add_output(parser, "DIR", "also write report.html, report.json and plots here", required=False)


def run(args: argparse.Namespace) -> None:
    from agriseg_tf.data import load

    data = load(args.data)
    for warning in data.notes:
        arguments.print_warning(warning)
    split = args.split or ("test" if "test" in data.splits else "val")
    data.frames(split)  # Raises for a missing split, before the slow import of TensorFlow.
    start_tensorflow()
    from agriseg_tf.evaluation.report_writer import (
        HTML_FILE,
        REPORT_FILES,
        open_report_directory,
        write_report_files,
    )

    with open_report_directory(args.output, args.overwrite) if args.output else nullcontext() as output:
        report = _evaluate_models(args, data, split)
        if args.json:
            for warning in filter(None, [*report.notes, report.weak_model_warning]):
                arguments.print_warning(warning)
        print(json.dumps(report.to_dict()) if args.json else report, flush=True)
        if output:
            with output.replace_atomically(*REPORT_FILES) as staging_directory:
                write_report_files(report, staging_directory)
            print(f"Open {args.output / HTML_FILE} to see where the model fails.", file=sys.stderr)


def _evaluate_models(args: argparse.Namespace, data: Dataset, split: str) -> Evaluation:
    from agriseg_tf.evaluation import evaluate

    warnings: list[str] = []
    model = _load_model(args, data, warnings).with_image_size(args.image_size)
    baseline = _load_model(argparse.Namespace(model=args.against), data, warnings) if args.against else None
    print(f"Scoring the {len(data.frames(split))} {split} frames of {args.data}.", file=sys.stderr)
    report = evaluate(model, data, split, against=baseline, mapping=args.mapping, corrected=args.corrected)
    report.model_name = args.model + (" at {}x{}".format(*args.image_size) if args.image_size else "")
    report.notes = list(
        map(args.message_formatter.translate_message, report.notes + (warnings if split != "train" else []))
    )
    if report.against:
        report.against.name = args.against
    return report


def _load_model(args: argparse.Namespace, data: Dataset, warnings: list[str]) -> SegmentationModel:
    """Load a model. A 0.1.0 run did not record its frames, but its data digest tells whether they are `data`'s."""
    from agriseg_tf.training import RunFolder

    model, path = open_model(args), Path(args.model)
    run = RunFolder(path if path.is_dir() else path.parent)
    if model.trained_on is None and path in (run.path, run.best, run.last) and run.has_started():
        if "train" not in data.splits or not (original_data := run.restore_splits(data)):
            warnings.append(
                f"{run.path} was trained with other train and val frames or masks than {data.root} has now. If that "
                "dataset has grown or been split again, score only frames that were added later, or retrain."
            )
        elif not run.read_settings()[0].init:
            model.trained_on = frozenset(frame.image_key for frame in original_data.frames("train"))
    return model
