"""Time the conversion of COCO polygons to images and masks: `agriseg import`, Datumaro and a pycocotools script.

    python benchmarks/importing.py DATA [--frames 100] [--scale 4] [--datumaro PYTHON]

The polygons are the outlines in DATA's training masks. PYTHON is an interpreter with Datumaro, the library that CVAT
converts with. Each figure is the best of three runs, without module imports. The script decodes and validates no image.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

ANNOTATIONS = "annotations/instances_train.json"


def write_coco(data: Path, frame_count: int, scale: int, root: Path) -> int:
    import cv2

    from agriseg_tf.data import load

    dataset, images, annotations = load(data, record=False), [], []
    (root / "images/train").mkdir(parents=True)
    for number, frame in enumerate(dataset.frames("train")[:frame_count], 1):
        image, mask = (
            cv2.resize(array, None, None, scale, scale, cv2.INTER_NEAREST)
            for array in (frame.image(), frame.mask())
        )
        Image.fromarray(image).save(root / "images/train" / (name := f"{number}.jpg"), quality=90)
        images.append({"id": number, "file_name": name, "height": mask.shape[0], "width": mask.shape[1]})
        for class_index in range(len(dataset.classes)):
            is_class = np.uint8(mask == class_index)
            for ring in cv2.findContours(is_class, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
                if len(ring := cv2.approxPolyDP(ring, scale, True)) > 2:
                    entry = {
                        "id": len(annotations) + 1,
                        "image_id": number,
                        "category_id": class_index + 1,
                        "iscrowd": 0,
                    }
                    box = {"area": cv2.contourArea(ring), "bbox": cv2.boundingRect(ring)}
                    annotations.append(entry | box | {"segmentation": [ring.ravel().tolist()]})
    classes = [{"id": number, "name": name} for number, name in enumerate(dataset.classes.names, 1)]
    (root / ANNOTATIONS).parent.mkdir()
    (root / ANNOTATIONS).write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": classes})
    )
    return len(annotations)


def load_agriseg() -> Callable[[Path, Path], object]:
    from agriseg_tf.data.importers import import_dataset

    return lambda source, output: import_dataset(source, output, unlabelled="void", split="train")


def load_script() -> Callable[[Path, Path], object]:
    from pycocotools.coco import COCO

    def convert(source: Path, output: Path) -> None:
        coco = COCO(source / ANNOTATIONS)
        shutil.copytree(source / "images/train", output)
        for number, image in coco.imgs.items():
            mask = np.zeros((image["height"], image["width"]), np.uint8, order="F")
            for shape in sorted(coco.imgToAnns[number], key=lambda shape: -shape["area"]):
                np.copyto(mask, shape["category_id"], where=coco.annToMask(shape).view(bool))
            Image.fromarray(mask).save(output / f"{number}.png", compress_level=3)

    return convert


def load_datumaro() -> Callable[[Path, Path], object]:
    from datumaro import Dataset

    def convert(source: Path, output: Path) -> None:
        dataset = Dataset.import_from(str(source), "coco_instances").transform("polygons_to_masks")
        dataset.export(str(output), "camvid", save_media=True, label_map="source")

    return convert


def measure_seconds(convert: Callable[[Path, Path], object], source: Path) -> float:
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        convert(source, Path(directory, "out"))
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--frames", type=int, default=100)
    parser.add_argument("--scale", type=int, default=1, help="the factor by which to enlarge the frames")
    parser.add_argument("--datumaro", metavar="PYTHON")
    parser.add_argument("--time", choices=("agriseg", "script", "datumaro"), help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.time:
        convert = globals()[f"load_{args.time}"]()
        print(min(measure_seconds(convert, args.data) for _ in range(3)))
        return
    with tempfile.TemporaryDirectory() as source:
        print(f"{write_coco(args.data, args.frames, args.scale, Path(source))} polygons")
        for name, python in (
            ("agriseg", sys.executable),
            ("script", sys.executable),
            ("datumaro", args.datumaro),
        ):
            if python:
                stdout = subprocess.check_output([python, __file__, source, "--time", name], text=True)
                print(f"{name}: {float(stdout.split()[-1]):.2f} s", flush=True)


if __name__ == "__main__":
    main()
