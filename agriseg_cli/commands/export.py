"""Write a model for deployment, as a SavedModel, an ONNX file or a LiteRT file.

Each export is reloaded, timed and compared with predict. One that loses too much accuracy is not written.
"""

import argparse
from pathlib import Path

from agriseg_cli import arguments
from agriseg_cli.geometry_arguments import add_geometry_arguments, load_geometry
from agriseg_cli.startup import open_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    arguments.add_output(
        parser, "DIR", "gets the SavedModel's next version, model.tflite, or model.onnx and segmenter.py"
    )
    add = parser.add_argument
    add(
        "--format", choices=("savedmodel", "onnx", "litert"), default="savedmodel", help="default: savedmodel"
    )
    add(
        "--solver",
        choices=("portable", "op"),
        default="portable",
        help="default: portable, which uses built-in ops only; op embeds the compiled solver and is exact",
    )
    add(
        "--precision",
        choices=("float32", "int8"),
        default="float32",
        help="default: float32; int8 quantizes an ONNX export's network, which speeds up DINOv2 most on CPUs with VNNI",
    )
    add(
        "--samples",
        metavar="DATA",
        type=Path,
        help="a dataset or a directory of images to verify on; default: the frames stored in the run directory",
    )
    add(
        "--size",
        metavar="HxW",
        type=arguments.parse_size,
        help="the frame size that model.onnx or model.tflite takes; default: that of the samples",
    )
    add(
        "--image-size",
        metavar="HxW",
        type=arguments.parse_size,
        help="run MODEL at this working size: smaller is faster; labels keep the input's size",
    )
    add(
        "--corrected", action="store_true", help="served frames will already have the model's lens correction"
    )
    add(
        "--min-agreement",
        metavar="X",
        type=float,
        help="the fraction of pixels that must get predict's label; replaces the default limit, which is a loss of "
        "1 point of mIoU or 1%% of the living pixels",
    )
    add_geometry_arguments(parser)
    arguments.add_bias(parser)


def run(args: argparse.Namespace) -> None:
    geometry = load_geometry(args)
    open_model(args).export(
        args.output,
        args.format,
        solver=args.solver,
        precision=args.precision,
        samples=args.samples,
        size=args.size,
        image_size=args.image_size,
        corrected=args.corrected,
        min_agreement=args.min_agreement,
        overwrite=args.overwrite,
        **geometry,
    )
