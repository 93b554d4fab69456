"""Export the untrained architecture of Ultralytics' YOLO26n-sem to ONNX, for compare_yolo.py.

Ultralytics is licensed under the AGPL, so this script runs in a separate environment and imports nothing of agriseg:

    python -m venv peer && peer/bin/pip install ultralytics onnx onnxslim onnxruntime
    peer/bin/python benchmarks/yolo_baseline.py WORK [--size 352 480] [--classes 11]

It writes WORK/yolo_labels.onnx, which is Ultralytics' export unchanged, and WORK/yolo_network.onnx, which is that
graph up to the logits at stride 8. No weights are downloaded, so the files serve for timing only.
"""

import argparse
import contextlib
import os
from pathlib import Path

# Ultralytics otherwise sends usage events and installs packages by itself.
os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false")

import onnx
from ultralytics import YOLO
from ultralytics.utils import YAML


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--size", type=int, nargs=2, default=(352, 480), metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--classes", type=int, default=11)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)

    with contextlib.chdir(args.work):
        # Ultralytics reads the scale "n" and the task from the file's name.
        configuration = YOLO("yolo26n-sem.yaml").model.yaml | {"nc": args.classes}
        YAML.save("yolo26n-sem-baseline.yaml", configuration)
        exported = YOLO("yolo26n-sem-baseline.yaml").export(format="onnx", imgsz=args.size)
        Path(exported).replace("yolo_labels.onnx")
        graph = onnx.load("yolo_labels.onnx").graph
        final_resize = [node for node in graph.node if node.op_type == "Resize"][-1]
        onnx.utils.extract_model(
            "yolo_labels.onnx", "yolo_network.onnx", [graph.input[0].name], [final_resize.input[0]]
        )


if __name__ == "__main__":
    main()
