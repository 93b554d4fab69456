"""The dataset, annotation export and video that commands.py times its cases on."""

import json
from pathlib import Path

import cv2
import numpy as np

import agriseg_tf as ag
from agriseg_tf.concurrency import map_in_threads
from agriseg_tf.io.paths import list_files
from agriseg_tf.media.video.writer import open_video_writer

VIDEO_SIZE, VIDEO_FPS = (360, 640), 10


class BenchmarkInputs:
    """`count` frames as a dataset, a COCO export and a video. Jobs write under `out`."""

    def __init__(self, source: Path, root: Path, count: int) -> None:
        self.count, self.data, self.out = count, root / "data", root / "out"
        self.video, self.coco = root / "drive.mp4", root / "coco/train.json"
        classes, source_paths = (
            ag.classes.ClassSet.read(source / "classes.csv"),
            list_files(source / "train/images"),
        )
        classes.write(self.data / "classes.csv")
        self.image_paths = [self.data / f"images/{index:05}.jpg" for index in range(count)]
        self.masks = [self.data / f"masks/{index:05}.png" for index in range(count)]

        def write_frame(index: int) -> list[dict]:
            image_path = source_paths[index * len(source_paths) // count]
            image, mask = (
                ag.data.read_image(image_path),
                ag.data.read_mask(source / f"train/masks/{image_path.stem}.png", classes),
            )
            # Shifted, so that no two are identical.
            image, mask = (np.roll(array, index % 64, 1) for array in (image, mask))
            ag.data.write_image(self.image_paths[index], image, durable=False)
            ag.data.write_mask(self.masks[index], mask, classes, durable=False)
            return [
                {"image_id": index, "category_id": index, "segmentation": [outline.ravel().tolist()]}
                for index in range(len(classes))
                for outline in cv2.findContours(
                    np.uint8(mask == index), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_TC89_L1
                )[0]
                if len(outline) > 5
            ]

        export = {
            "annotations": [
                shape for shapes in map_in_threads(write_frame, range(count)) for shape in shapes
            ],
            "images": [
                {"id": index, "file_name": str(image_path)}
                for index, image_path in enumerate(self.image_paths)
            ],
            "categories": [{"id": index, "name": name} for index, name in enumerate(classes.names)],
        }
        self.coco.parent.mkdir()
        self.coco.write_text(json.dumps(export))
        scene = cv2.resize(ag.data.read_image(source_paths[0]), VIDEO_SIZE[::-1])
        with open_video_writer(self.video, VIDEO_FPS) as write:
            for index in range(count):
                write(np.roll(scene, 3 * index, 1))
