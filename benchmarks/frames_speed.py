"""`agriseg frames` at 1 Hz against decoding the same video and discarding the frames.

    python benchmarks/frames_speed.py VIDEO

It times VIDEO as it is, and re-encoded as an action camera records: 1080p at 30 Hz, H.264 at 20 Mbit/s, with a key
frame every 15 frames. The implementations are interleaved, and the median of each is shown. Imports are not timed.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import av
import cv2

from agriseg_cli.startup import import_library


def encode_like_action_camera(source: Path, target: Path) -> Path:
    with av.open(str(source)) as reader, av.open(str(target), "w") as writer:
        settings = {"preset": "superfast", "b": "20M", "x264-params": "keyint=15:scenecut=0:bframes=0"}
        stream = writer.add_stream("libx264", 30, settings)
        stream.codec_context.width, stream.codec_context.height = 1920, 1080
        for index, frame in zip(range(900), reader.decode(video=0), strict=False):
            resized = av.VideoFrame.from_ndarray(
                frame.reformat(1920, 1080, "yuv420p").to_ndarray(), "yuv420p"
            )
            resized.pts = index
            writer.mux(stream.encode(resized))
        writer.mux(stream.encode())
    return target


def decode_with_ffmpeg(path: Path) -> None:
    """On all cores, and without conversion to RGB."""
    with av.open(str(path)) as container:
        container.streams.video[0].codec_context.thread_type = "AUTO"
        for _ in container.decode(video=0):
            pass


def decode_with_opencv(path: Path) -> None:
    """`grab` also skips the conversion to RGB."""
    video = cv2.VideoCapture(str(path))
    while video.grab():
        pass


def print_comparison(title: str, implementations: dict[str, Callable[[], object]], rounds: int) -> None:
    wall_times: dict[str, list[float]] = {name: [] for name in implementations}
    cpu_times: dict[str, list[float]] = {name: [] for name in implementations}
    for _ in range(rounds):
        for name, run in implementations.items():
            start = time.perf_counter(), time.process_time()
            run()
            wall_times[name].append(time.perf_counter() - start[0])
            cpu_times[name].append(time.process_time() - start[1])
    print(f"\n{title:28}{'wall s':>9}{'speed':>8}{'CPU s':>9}{'speed':>8}")
    for name in implementations:
        cells = ""
        for times in (wall_times, cpu_times):
            baseline = min(
                statistics.median(times[other]) for other in times if other.startswith("decode only")
            )
            cells += f"{statistics.median(times[name]):9.3f}{baseline / statistics.median(times[name]):8.0%}"
        print(f"{name:28}{cells}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", type=Path, help="a 16:9 video")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    import_library()
    from agriseg_tf.camera import Camera
    from agriseg_tf.capture import extract_frames

    def create_implementations(path: Path, temporary_directory: str) -> dict[str, Callable[[], object]]:
        camera = Camera.load("gopro-hero3")
        return {
            "decode only, FFmpeg (PyAV)": lambda: decode_with_ffmpeg(path),
            "decode only, OpenCV": lambda: decode_with_opencv(path),
            "frames": lambda: extract_frames(path, tempfile.mkdtemp(dir=temporary_directory)),
            "frames --camera": lambda: extract_frames(
                path, tempfile.mkdtemp(dir=temporary_directory), camera=camera
            ),
        }

    with tempfile.TemporaryDirectory() as temporary_directory:
        print_comparison(
            args.video.name, create_implementations(args.video, temporary_directory), args.rounds
        )
        action_video = encode_like_action_camera(args.video, Path(temporary_directory, "action.mp4"))
        print_comparison(
            "1080p, key frame every 15",
            create_implementations(action_video, temporary_directory),
            args.rounds,
        )


if __name__ == "__main__":
    main()
