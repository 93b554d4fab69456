"""Time a `fast` model against the architecture of Ultralytics' YOLO26n-sem, in ONNX Runtime at the same size.

    python benchmarks/compare_yolo.py WORK [--model offroad] [--threads 1 2]

Run yolo_baseline.py into WORK first; its input size is used here. YOLO is untrained, so only time is compared.

"Network" ends at the logits. For `fast` it includes the conversion of uint8 pixels and the edge weights, whereas YOLO
gets preprocessed floats. "Labels" is each package's default ONNX export, which for `fast` includes the solver. The
graphs run in alternation, and each figure is a median.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np

# ONNX Runtime's official builds otherwise report every session to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

ROUND_COUNT, RUNS_PER_ROUND = 8, 10


def create_session(path: Path, thread_count: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    # The threads of an idle session would otherwise spin on the cores that the timed one needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def export_model(name: str, size: tuple[int, int], work_directory: Path) -> None:
    """Write `fast_network.onnx` and `fast_labels/model.onnx` into `work_directory`."""
    import tensorflow as tf

    import agriseg_tf as ag
    from agriseg_tf.export.onnx_conversion import convert_function, save_model

    model = ag.models.load(name, image_size=size)

    @tf.function(input_signature=[tf.TensorSpec((1, *size, 3), tf.uint8, "images")], autograph=False)
    def run_network(images: tf.Tensor) -> dict[str, tf.Tensor]:
        return model(tf.cast(images, tf.float32), training=False)

    save_model(convert_function(run_network), work_directory / "fast_network.onnx")
    model.export(work_directory / "fast_labels", "onnx", verbose=False, size=size, overwrite=True)


def measure_milliseconds(paths: list[Path], thread_count: int) -> np.ndarray:
    """Return the median time of each graph on a random image."""
    sessions, seconds = [create_session(path, thread_count) for path in paths], [[] for _ in paths]
    for _ in range(ROUND_COUNT):
        for session, session_seconds in zip(sessions, seconds, strict=True):
            (spec,) = session.get_inputs()
            pixels = np.random.default_rng(0).integers(256, size=spec.shape, dtype=np.uint8)
            inputs = {spec.name: pixels if spec.type == "tensor(uint8)" else pixels / np.float32(255)}
            for _ in range(RUNS_PER_ROUND):
                start = time.perf_counter()
                session.run(None, inputs)
                session_seconds.append(time.perf_counter() - start)
    return 1000 * np.median(seconds, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default="offroad", help="a model of the `fast` backbone")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--reuse", action="store_true", help="time the exports of an earlier run in WORK")
    args = parser.parse_args()
    size = tuple(create_session(args.work / "yolo_network.onnx", 1).get_inputs()[0].shape[2:])
    if not args.reuse:
        export_model(args.model, size, args.work)

    pairs = {
        "Network": ("fast_network.onnx", "yolo_network.onnx"),
        "Labels": ("fast_labels/model.onnx", "yolo_labels.onnx"),
    }
    print(
        f"| At {size[0]}×{size[1]} | Threads | `fast`, ms | YOLO26n-sem, ms | Speed-up |\n|---|--:|--:|--:|--:|"
    )
    for thread_count in args.threads:
        for title, files in pairs.items():
            fast, yolo = measure_milliseconds([args.work / file for file in files], thread_count)
            print(f"| {title} | {thread_count} | {fast:.1f} | {yolo:.1f} | {yolo / fast:.2f}× |")


if __name__ == "__main__":
    main()
