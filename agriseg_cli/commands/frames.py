"""Sample videos and ROS bags into undistorted frames to label.

The frames are added to DIR/images, which may contain frames of other videos. DIR/frames.json records each one's
video and time.
"""

import argparse
from pathlib import Path

from agriseg_cli import arguments
from agriseg_cli.source_arguments import add_bit_depth_argument, add_corrected_arguments, add_topic_argument
from agriseg_cli.startup import start_tensorflow


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "videos", metavar="VIDEO", type=Path, nargs="+", help="videos, bags, or directories that contain them"
    )
    arguments.add_output(parser, "DIR", "the frame directory")
    parser.add_argument(
        "--rate",
        metavar="HZ",
        type=arguments.parse_positive_float,
        default=1,
        help="frames per second (default: 1)",
    )
    parser.add_argument("--camera", metavar="CAMERA.json|gopro-hero3", help="undistort with this camera")
    parser.add_argument(
        "--select",
        metavar="N",
        type=arguments.parse_positive_int,
        help="keep N frames of each directory of videos: sharp, distinct and evenly spaced",
    )
    parser.add_argument(
        "--model", metavar="MODEL", help="with --select, prefer frames that it is uncertain of"
    )
    add_topic_argument(parser)
    add_bit_depth_argument(parser)
    add_corrected_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from agriseg_tf.camera import Camera
    from agriseg_tf.capture import extract_frames
    from agriseg_tf.errors import DataError

    camera = Camera.load(args.camera) if args.camera else None
    model = args.model
    if args.select and model:
        start_tensorflow()
        from agriseg_tf import models

        model = models.load(model)
    result = extract_frames(
        args.videos,
        args.output,
        rate=args.rate,
        camera=camera,
        select=args.select,
        model=model,
        topic=args.topic,
        bit_depth=args.bit_depth,
        corrected=args.corrected,
        overwrite=args.overwrite,
    )
    for warning in result.notes:
        print(f"Warning: {warning}")
    if result.camera:
        print(result.camera.describe_view())
    sampled_count = f" of {result.sampled}" if args.select else ""
    print(f"Wrote {len(result.frames)}{sampled_count} frames to {args.output / 'images'}.")
    if result.failures:
        raise DataError("\n  ".join(["These videos gave no frames:", *result.failures]))
