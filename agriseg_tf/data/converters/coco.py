"""COCO, with one RLE annotation for each class in each image, as in COCO-Stuff."""

import json
from collections import defaultdict
from collections.abc import Sequence

import cv2
import numpy as np
from pycocotools import mask as coco_mask

from agriseg_tf.classes import VOID
from agriseg_tf.data.converters.writer import ConvertedFrame, FormatWriter
from agriseg_tf.data.importers.annotations import JsonObject
from agriseg_tf.data.importers.formats.coco import VOID_INFO
from agriseg_tf.run_length_encoding import find_runs


class CocoWriter(FormatWriter[list[JsonObject]]):
    """Writes `annotations/instances_SPLIT.json`. Category ids are class indices plus 1, and void is uncovered."""

    def write_frame(self, frame: ConvertedFrame, mask: np.ndarray) -> list[JsonObject]:
        height, width = frame.size
        column_major = cv2.transpose(mask)
        starts, lengths = find_runs(column_major)
        run_labels, annotations = column_major.take(starts), []
        for class_index in np.unique(run_labels[run_labels != VOID]).tolist():
            is_selected = run_labels == class_index
            offsets = np.stack([starts[is_selected], (starts + lengths)[is_selected]], axis=1).ravel()
            counts = np.trim_zeros(np.diff(offsets, prepend=0, append=mask.size), "b")
            rle = coco_mask.frPyObjects({"size": [height, width], "counts": counts}, height, width)
            annotations.append(
                {
                    "category_id": class_index + 1,
                    "segmentation": {"size": [height, width], "counts": rle["counts"].decode()},
                    "area": int(lengths[is_selected].sum()),
                    "bbox": coco_mask.toBbox(rle).tolist(),
                    "iscrowd": 0,
                }
            )
        return annotations

    def write_index(self, frames: Sequence[tuple[ConvertedFrame, list[JsonObject]]]) -> list[str]:
        # Datumaro and CVAT read the category id 0 as "no label".
        categories = [
            {"id": class_index + 1, "name": name, "supercategory": "", "color": color}
            for class_index, (name, color) in enumerate(
                zip(self.classes.names, self.classes.colors.tolist(), strict=True)
            )
        ]
        images, annotations, annotation_count = defaultdict(list), defaultdict(list), 0
        for image_id, (frame, frame_annotations) in enumerate(frames, 1):
            height, width = frame.size
            images[frame.split].append(
                {"id": image_id, "file_name": frame.file_name, "height": height, "width": width}
            )
            for annotation in frame_annotations:
                annotation_count += 1
                annotations[frame.split].append({"id": annotation_count, "image_id": image_id, **annotation})
        (self.directory / "annotations").mkdir()
        for split in images:
            document = {"info": VOID_INFO, "licenses": [], "categories": categories}
            document |= {"images": images[split], "annotations": annotations[split]}
            (self.directory / "annotations" / f"instances_{split}.json").write_text(
                json.dumps(document), "ascii"
            )
        return []
