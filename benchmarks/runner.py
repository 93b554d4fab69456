"""The speed of an ONNX export's runner on a video, and its agreement with `Stream`.

    python benchmarks/runner.py MODEL VIDEO [--size 320x640] [--frames 100] [--minutes 0] [--export DIR]

VIDEO may be a directory of frames. They are resized to `--size` first. Times are medians, on all cores.

`--minutes` then loops through that much video at 30 frames a second, and prints the resident memory at intervals.
"""

import argparse
import itertools
import mmap
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cv2
import numpy as np

import agriseg_tf as ag
from agriseg_cli.arguments import parse_size
from agriseg_tf.media.video.reader import VideoFileSource
from agriseg_tf.runtime import Segmenter

durations: dict[str, list[float]] = defaultdict(list)


def time_call(name: str, function: Callable, *arguments: Any) -> Any:
    start = time.perf_counter()
    result = function(*arguments)
    durations[name].append(time.perf_counter() - start)
    return result


class ProfiledSegmenter(Segmenter):
    def _run_network(self, *arguments: Any) -> Any:
        return time_call("Runner: resizing and network", super()._run_network, *arguments)

    def _decode_outputs(self, *arguments: Any) -> Any:
        return time_call("Runner: solver and upsampling", super()._decode_outputs, *arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("video", type=Path)
    parser.add_argument("--size", type=parse_size, default=(320, 640))
    parser.add_argument("--frames", type=int, default=100)
    parser.add_argument("--minutes", type=float, default=0)
    parser.add_argument("--export", help="an existing export of the model")
    args = parser.parse_args()

    model = ag.models.load(args.model)
    if args.video.is_dir():
        images = map(ag.data.read_image, sorted(args.video.iterdir()))
    else:
        images = (frame.image for frame in VideoFileSource(args.video).read_frames())
    frames = [
        cv2.resize(image, args.size[::-1], interpolation=cv2.INTER_AREA)
        for image in itertools.islice(images, args.frames)
    ]
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = (
            args.export or ag.export.export(model, temporary_directory, "onnx", samples=frames).path.parent
        )
        profiled, stream = ProfiledSegmenter(directory), ag.prediction.Stream(model)
        actual = [time_call("Runner", profiled, frame).labels for frame in frames]
        expected = [time_call("Stream", stream, frame).labels for frame in frames]
        for name, seconds in sorted(durations.items()):
            print(f"{name}: {1000 * np.median(seconds):.1f} ms")
        print(f"They agree on {np.mean(np.equal(actual, expected)):.2%} of pixels.")

        segmenter, frame_count = Segmenter(directory), round(args.minutes * 60 * 30)
        for index, frame in enumerate(
            itertools.islice(itertools.cycle(frames + frames[::-1]), frame_count), 1
        ):
            segmenter(frame, index / 30)
            if index % max(1, frame_count // 10) == 0:
                page_count = int(Path("/proc/self/statm").read_text().split()[1])
                print(f"{index} frames: {page_count * mmap.PAGESIZE >> 20} MB")


if __name__ == "__main__":
    main()
