"""Train a model on a dataset directory.

The defaults follow from the data, and an estimate of the run's time is printed first. RUN receives model.keras, and
logs/ for TensorBoard. The model is the last checkpoint, unless an earlier one is significantly better on val. Training
uses all GPUs of this machine, or with TF_CONFIG set, all workers of that cluster. With --teacher it also uses frames
that have no mask, and DATA needs no masks at all.
"""

import argparse
import dataclasses
import logging
import sys
from typing import TYPE_CHECKING

from agriseg_cli import arguments, source_arguments
from agriseg_cli.startup import start_tensorflow

if TYPE_CHECKING:
    from agriseg_tf.classes import ClassSet
    from agriseg_tf.training import RunFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_data(parser)
    arguments.add_output(parser, "RUN", "the run directory")
    add = parser.add_argument
    # The library validates these two names. Listing its choices here would make --help import TensorFlow.
    add(
        "--model",
        metavar="FAMILY",
        help="deep-ssvm (the default), softmax (without edges), autoencoder, superpixel-ssvm or reranker",
    )
    add(
        "--backbone",
        metavar="NAME",
        help="accurate (the default), large, fast or medium (real time on a CPU), or paper",
    )
    add("--transfer", action="store_true", default=None, help="give a paper's model ImageNet probabilities")
    add(
        "--epochs",
        type=arguments.parse_positive_int,
        metavar="N",
        help="default: from the number of frames, and fewer if val plateaus",
    )
    add("--batch-size", type=arguments.parse_positive_int, metavar="N")
    add("--learning-rate", type=arguments.parse_positive_float, metavar="X", help="the schedule's peak")
    add(
        "--image-size",
        type=arguments.parse_size,
        metavar="HxW",
        help="the size at which the network sees frames",
    )
    add("--seed", type=arguments.parse_seed, metavar="N", help="default: 0")
    add("--weights", metavar="SOURCE", help="the encoder's weights: a hub name, a local directory, or none")
    add("--init", metavar="MODEL", help="fine-tune this model, whose classes may differ")
    add("--teacher", metavar="MODEL", help="a model, such as farm, that labels the frames that have no mask")
    add(
        "--teacher-frames",
        type=arguments.parse_positive_int,
        metavar="N",
        help="the maximum number of frames without a mask that the teacher labels; default: 500",
    )
    add("--footage", nargs="+", metavar="PATH", help="videos, bags or directories of images for the teacher")
    source_arguments.add_topic_argument(parser)
    source_arguments.add_bit_depth_argument(parser)
    source_arguments.add_corrected_arguments(parser)
    add(
        "--mapping",
        metavar="CSV",
        help="lines of source,group: DATA's names for --init's or --teacher's classes",
    )
    add(
        "--fill-void",
        action="store_true",
        default=None,
        help="the masks are points or scribbles: treat all their void pixels as unlabelled, and fill them in",
    )
    add("--resume", action="store_true", help="continue from RUN's last checkpoint")


def run(args: argparse.Namespace) -> None:
    from agriseg_tf.data import load

    data = load(args.data, classes=_get_student_classes(args), fill_void=bool(args.fill_void))
    for warning in data.notes:
        logging.getLogger("agriseg_tf").warning("%s", warning)
    start_tensorflow()
    from agriseg_tf.distributed import get_default_strategy, is_chief
    from agriseg_tf.training import Settings, train

    settings = Settings(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Settings)})
    strategy = get_default_strategy()
    run_directory = train(
        data, args.output, settings, resume=args.resume, overwrite=args.overwrite, strategy=strategy
    )
    if is_chief(strategy):
        _print_summary(run_directory)


def _print_summary(run_directory: RunFolder) -> None:
    from agriseg_tf.training.run_directory import AGREEMENT_METRIC, find_highest_scoring_epoch

    history = run_directory.read_history()
    best, highest = history.best, find_highest_scoring_epoch(history.epochs)
    scores = {epoch: f"{100 * score:.1f}" for epoch, score in history.get_validation_scores().items()}
    if best in scores and highest in scores and scores[highest] != scores[best]:
        print(
            f"Epoch {highest} scored {scores[highest]}, which is not significantly higher.", file=sys.stderr
        )
    line = f"{run_directory.best}: epoch {best}" + (f", val mIoU {scores[best]}" if best in scores else "")
    if (agreement := history.epochs[-1].get(AGREEMENT_METRIC)) is not None:
        line += (
            f", agreement with the teacher {100 * agreement:.1f} (mIoU against its labels, not an accuracy)"
        )
    print(line)


def _get_student_classes(args: argparse.Namespace) -> ClassSet | None:
    """Return the classes that DATA takes if it has no masks, or None if the run has no teacher."""
    if not (args.teacher or args.resume):
        return None
    start_tensorflow()
    from agriseg_tf.models.loading import read_model_classes
    from agriseg_tf.teaching import derive_student_classes
    from agriseg_tf.training import RunFolder, Settings

    run_directory = RunFolder(args.output)
    stored = run_directory.read_settings()[0] if args.resume and run_directory.has_started() else Settings()
    if stored.teacher and run_directory.last.exists():
        # An upgrade may have added classes to a bundled teacher.
        return read_model_classes(run_directory.last)
    if teacher := args.teacher or stored.teacher:
        return derive_student_classes(read_model_classes(teacher), args.mapping or stored.mapping)
    return None
