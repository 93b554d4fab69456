"""Write a dataset, or predictions with their images, as COCO, CVAT masks or YOLO polygons.

The source is not modified. `agriseg import` reads each of these formats back.
"""

import argparse
from pathlib import Path

from agriseg_cli import arguments

FORMATS = "coco", "cvat-mask", "yolo"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="DATA",
        type=Path,
        help="a dataset directory, or the output directory of `agriseg predict`",
    )
    arguments.add_output(parser, "OUT", "the directory to write")
    parser.add_argument("--format", choices=FORMATS, required=True, help="the annotation format to write")
    parser.add_argument(
        "--images", metavar="DIR", type=Path, help="for predictions, the directory of their images"
    )
    parser.add_argument(
        "--tolerance",
        metavar="PIXELS",
        type=float,
        default=0,
        help="for yolo, how far simplification may move an outline (default: 0, which keeps every pixel)",
    )


def run(args: argparse.Namespace) -> None:
    from agriseg_tf.data.converters import convert_dataset

    result = convert_dataset(
        args.source,
        args.output,
        format=args.format,
        images=args.images,
        tolerance=args.tolerance,
        overwrite=args.overwrite,
    )
    for note in result.notes:
        print(f"Note: {args.message_formatter.translate_message(note)}")
    counts = ", ".join(f"{count} {split}" for split, count in result.frames.items())
    print(f"Converted {counts} frames ({args.format}) into {args.output}.")
