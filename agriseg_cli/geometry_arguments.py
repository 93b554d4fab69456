"""The options that give a camera's intrinsics and mount for measurements."""

import argparse
from pathlib import Path
from typing import Any


def add_geometry_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--camera",
        metavar="FILE",
        help="the frames' intrinsics, for measurements only: camera.json, or a ROS or OpenCV calibration YAML",
    )
    parser.add_argument(
        "--mount", metavar="FILE", type=Path, help="mount.json: the camera's pose, for measurements in metres"
    )


def load_geometry(args: argparse.Namespace) -> dict[str, Any]:
    """Read the files of `--camera` and `--mount`, and return them as keyword arguments."""
    from agriseg_tf.camera import Camera, Mount

    return {
        "camera": Camera.load(args.camera) if args.camera else None,
        "mount": Mount.load(args.mount) if args.mount else None,
    }
