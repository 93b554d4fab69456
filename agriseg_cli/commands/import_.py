"""Convert an annotation tool's export into a dataset directory.

It detects LabelMe, COCO, CVAT, Label Studio, Supervisely, VIA, Pascal VOC, Cityscapes, Roboflow, YOLO,
Ultralytics, LightlyTrain and plain directories of images and masks. The source is not modified.
A GeoTIFF with a mask or GeoJSON polygons is cut into tiles, and split by blocks of ground.
"""

import argparse
from pathlib import Path

from agriseg_cli import arguments

FORMATS = (
    *("cityscapes", "roboflow", "labelme", "coco", "label-studio", "supervisely", "via", "cvat"),
    *("cvat-mask", "voc", "mask-yaml", "folders", "yolo"),
)
PARAMETER_FLAGS = {"fill_boxes=True": "--boxes fill"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        type=Path,
        help="a directory, a zip archive, one annotation file or a GeoTIFF",
    )
    arguments.add_output(parser, "DATA", "the dataset directory to write")
    parser.add_argument("--append", action="store_true", help="add to DATA; its frames keep their splits")
    parser.add_argument(
        "--format", metavar="NAME", choices=FORMATS, help=f"{', '.join(FORMATS)} (default: detect it)"
    )
    parser.add_argument("--images", metavar="DIR", type=Path, help="the image directory (default: detect it)")
    parser.add_argument(
        "--masks",
        metavar="DIR",
        type=Path,
        help="the mask directory (default: detect it), or a GeoTIFF's mask or GeoJSON file",
    )
    parser.add_argument(
        "--split",
        choices=("train", "val", "test", "by-recording"),
        help="one split for all frames, or new splits by recording (default: the source's splits)",
    )
    parser.add_argument("--unlabelled", metavar="void|CLASS", help="the class of pixels that no shape covers")
    parser.add_argument(
        "--classes", metavar="FILE", type=Path, help="a class list, which replaces the source's"
    )
    parser.add_argument(
        "--mapping", metavar="FILE", type=Path, help="a CSV file of source,group that merges classes"
    )
    parser.add_argument(
        "--boxes",
        choices=("void", "fill"),
        default="void",
        help="make the pixels in boxes void (default), or label them",
    )
    parser.add_argument(
        "--frames",
        metavar="DIR",
        type=Path,
        help="the output directory of `agriseg frames`, if a tool renamed its images",
    )
    parser.add_argument(
        "--tile-size",
        metavar="N",
        type=arguments.parse_positive_int,
        help="the side of a GeoTIFF's tiles in pixels (default: up to 512)",
    )
    parser.add_argument(
        "--class-property",
        metavar="NAME",
        help="the GeoJSON property that holds the class (default: detect it)",
    )
    parser.add_argument("--raw", action="store_true", help="such images are not undistorted")


def run(args: argparse.Namespace) -> None:
    from agriseg_tf.data.importers import import_dataset

    result = import_dataset(
        args.source,
        args.output,
        format=args.format,
        unlabelled=args.unlabelled,
        classes=args.classes,
        mapping=args.mapping,
        images=args.images,
        masks=args.masks,
        split=args.split,
        frames=args.frames,
        raw=args.raw,
        fill_boxes=args.boxes == "fill",
        tile_size=args.tile_size,
        class_property=args.class_property,
        append=args.append,
        overwrite=args.overwrite,
    )
    for line in result.describe_skipped(limit=10):
        print(line)
    for note in result.notes:
        print(f"Note: {args.message_formatter.translate_message(note)}")
    counts = ", ".join(f"{count} {split}" for split, count in result.frames.items()) or "no new"
    print(f"Imported {counts} frames ({result.format}) into {args.output}. Classes: {len(result.classes)}.")
