"""Fit a fisheye lens model to images or a video of a chessboard, or with --ground a camera's mount."""

import argparse
from pathlib import Path

from agriseg_cli import arguments
from agriseg_cli.source_arguments import add_bit_depth_argument, add_topic_argument

_MIN_COVERAGE = 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs", metavar="IMAGES", type=Path, nargs="+", help="images, a video, a bag, or their directory"
    )
    parser.add_argument(
        "--board",
        metavar="COLSxROWS",
        type=arguments.parse_size,
        required=True,
        help="the number of inner corners: 9x6 for a board of 10 by 7 squares",
    )
    arguments.add_output(parser, "CAMERA.json", "the camera file to write, or with --ground the mount file")
    parser.add_argument(
        "--ground",
        action="store_true",
        help="fit the camera's height and angles to one image of a board on the ground, parallel to the vehicle",
    )
    parser.add_argument(
        "--square-size",
        metavar="METRES",
        type=arguments.parse_positive_float,
        help="with --ground: the side of a square",
    )
    parser.add_argument(
        "--camera", metavar="FILE", help="with --ground: camera.json, or a ROS or OpenCV calibration YAML"
    )
    add_topic_argument(parser)
    add_bit_depth_argument(parser)


def run(args: argparse.Namespace) -> None:
    from agriseg_tf.capture import calibrate
    from agriseg_tf.errors import UsageError
    from agriseg_tf.io.output_directory import open_output

    if args.output.is_dir():
        raise UsageError(f"{args.output} is a directory. Pass the file to write, such as camera.json.")
    if args.ground:
        _calibrate_ground(args)
        return
    if args.square_size or args.camera:
        raise UsageError("--square-size and --camera apply only with --ground.")
    with open_output(args.output.parent, "calibrate", overwrite=args.overwrite) as output:
        output.check_replaceable(args.output.name)
        result = calibrate(args.inputs, args.board, topic=args.topic, bit_depth=args.bit_depth)
        with output.replace_atomically(args.output.name) as staging_directory:
            result.camera.write_file(staging_directory / args.output.name)
    for reason in result.skipped:
        print(f"Skipped: {reason}")
    for warning in result.notes:
        print(f"Warning: {warning}")
    before, after = result.line_deviations
    print(f"Reprojection error: {result.error:.2f} pixels (RMS), over {len(result.image_errors)} images.")
    print(
        f"The board's lines deviate from straight by {before:.2f} pixels, and by {after:.2f} after undistortion."
    )
    print(f"The board covered {result.coverage:.0%} of the image.")
    if result.coverage < _MIN_COVERAGE:
        print("Warning: the rest is extrapolated. Add images with the board near the edges and corners.")
    print(result.camera.describe_view())
    height, width = result.camera.size
    print(f"Wrote {args.output}, for {height}x{width} (height x width) and any size of that aspect ratio.")


def _calibrate_ground(args: argparse.Namespace) -> None:
    from agriseg_tf.camera import Camera
    from agriseg_tf.capture import calibrate_ground
    from agriseg_tf.errors import UsageError
    from agriseg_tf.io.output_directory import open_output

    if len(args.inputs) != 1 or not args.square_size or not args.camera:
        raise UsageError("--ground needs exactly one image, --square-size and --camera.")
    camera = Camera.load(args.camera)
    if args.output.resolve() == Path(args.camera).resolve():
        raise UsageError(f"{args.output} is the camera file. Write the mount to another, such as mount.json.")
    with open_output(args.output.parent, "calibrate", overwrite=args.overwrite) as output:
        output.check_replaceable(args.output.name)
        mount, error = calibrate_ground(args.inputs[0], args.board, args.square_size, camera)
        with output.replace_atomically(args.output.name) as staging_directory:
            mount.write_file(staging_directory / args.output.name)
    print(
        f"Height {mount.height:.3f} m, pitch {mount.pitch:.2f}°, roll {mount.roll:.2f}°, yaw {mount.yaw:.2f}°."
    )
    print(f"Reprojection error: {error:.2f} pixels (RMS). The yaw is relative to the board's edges.")
    print(f"Wrote {args.output}. Its x and y are 0: set them to the camera's position on the vehicle.")
