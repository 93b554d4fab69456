"""Label images, videos, ROS bags or a live camera.

Each image produces DIR/STEM.png, a palette PNG of class ids at the image's size. Any other input produces a directory
of such files and their timestamps, and a bag also produces a bag. DIR/classes.csv lists the ids. A GeoTIFF of
any size is labelled in tiles, into DIR/STEM.tif on the same grid.
"""

import argparse

from agriseg_cli import arguments
from agriseg_cli.geometry_arguments import add_geometry_arguments, load_geometry
from agriseg_cli.source_arguments import (
    add_bit_depth_argument,
    add_corrected_arguments,
    add_input_option_argument,
    add_topic_argument,
)
from agriseg_cli.startup import open_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument(
        "inputs",
        metavar="INPUT",
        nargs="+",
        help="an image, video, bag or directory; or one /dev/videoN, URL, pipe, or - for stdin",
    )
    arguments.add_output(parser, "DIR", "the output directory")
    parser.add_argument(
        "--overlay", action="store_true", help="also draw the labels over each image or video"
    )
    parser.add_argument(
        "--alternatives",
        type=arguments.parse_positive_int,
        metavar="M",
        help="also write a deep SSVM's M best diverse labelings of each image, and a map of where they disagree",
    )
    parser.add_argument(
        "--tile",
        action="store_true",
        help="label large images in overlapping tiles instead of shrinking them",
    )
    parser.add_argument("--frame-by-frame", action="store_true", help="disable temporal smoothing")
    parser.add_argument(
        "--image-size",
        metavar="HxW",
        type=arguments.parse_size,
        help="run MODEL at this working size: smaller is faster; labels keep the input's size",
    )
    add_topic_argument(parser)
    add_bit_depth_argument(parser)
    add_input_option_argument(parser)
    add_corrected_arguments(parser)
    parser.add_argument(
        "--measure",
        metavar="NAMES",
        default=(),
        help="write DIR/measurements.jsonl, with any of cover,obstacles,rows,edge for each frame",
    )
    add_geometry_arguments(parser)
    arguments.add_bias(parser)


def run(args: argparse.Namespace) -> None:
    geometry = load_geometry(args)
    model = open_model(args)
    from agriseg_tf.errors import DataError
    from agriseg_tf.prediction import predict_files

    summary = predict_files(
        model,
        args.inputs,
        args.output,
        overlay=args.overlay,
        alternatives=args.alternatives,
        tile=args.tile,
        frame_by_frame=args.frame_by_frame,
        topic=args.topic,
        bit_depth=args.bit_depth,
        input_options=args.input_options,
        image_size=args.image_size,
        corrected=args.corrected,
        measure=args.measure,
        overwrite=args.overwrite,
        **geometry,
    )
    for warning in summary.warnings:
        arguments.print_warning(warning)
    if summary.frame_count:
        print(f"Labelled {summary.frame_count} frame{'s' * (summary.frame_count > 1)} into {args.output}.")
        if summary.latency:
            print(summary.latency)
    if summary.errors:
        raise DataError("\n  ".join(summary.errors))
