"""The cases of commands.py: each command or call, and its floor, the work that it cannot avoid."""

import argparse
import collections
import contextlib
import functools
import inspect
import io
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np
from command_inputs import VIDEO_FPS, BenchmarkInputs
from PIL import Image
from pycocotools import mask as coco_mask

import agriseg_tf as ag
from agriseg_cli.main import main as agriseg
from agriseg_tf.capture.chessboard import find_corners
from agriseg_tf.concurrency import get_cpu_count
from agriseg_tf.data.converters import convert_dataset
from agriseg_tf.data.importers import import_dataset
from agriseg_tf.io.paths import list_files


class TimedJobs(NamedTuple):
    """What is timed, and the part of it that cannot be avoided, with a name for that part.

    `warm` jobs have no first-call cost, so both run in one process.
    """

    work: Callable[[], object]
    floor: Callable[[], object] | None = None
    floor_name: str = ""
    warm: bool = False


class BenchmarkCase(NamedTuple):
    """`prepare` is not timed. A case with `scales=False` runs on the small input only."""

    name: str
    prepare: Callable[[BenchmarkInputs], TimedJobs]
    scales: bool = True


def map_in_thread_pool(function: Callable, items: object) -> list:
    """Map with the standard library's pool, so that floors do not depend on this package."""
    with ThreadPoolExecutor(get_cpu_count()) as pool:
        return list(pool.map(function, items))


def decode_image(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        return np.asarray(image)


def decode_images(paths: list[Path]) -> None:
    map_in_thread_pool(lambda path: decode_image(path).shape, paths)


def read_video_frames(path: Path) -> Iterator[av.VideoFrame]:
    with av.open(str(path)) as container:
        container.streams.video[0].codec_context.thread_type = "AUTO"
        yield from container.decode(video=0)


def create_command_job(*arguments: object) -> Callable[[], None]:
    def run() -> None:
        printed = io.StringIO()
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            status = agriseg(list(map(str, arguments)))
        if status:
            raise RuntimeError(printed.getvalue().strip().splitlines()[-1])

    return run


def create_python_job(*arguments: object) -> Callable[[], object]:
    return lambda: subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def list_file_cases(args: argparse.Namespace) -> Iterator[BenchmarkCase]:
    def copy_image(inputs: BenchmarkInputs, index: int) -> np.ndarray:
        return decode_image(shutil.copyfile(inputs.image_paths[index], inputs.out / f"{index}.jpg"))

    def prepare_mask_import(inputs: BenchmarkInputs) -> TimedJobs:
        def convert(index: int) -> None:
            copy_image(inputs, index)
            with Image.open(inputs.masks[index]) as mask:
                mask.save(inputs.out / f"{index}.png", compress_level=3)

        work = functools.partial(import_dataset, inputs.data, inputs.out)
        return TimedJobs(
            work, lambda: map_in_thread_pool(convert, range(inputs.count)), "decoding, copying, PNG"
        )

    def prepare_coco_import(inputs: BenchmarkInputs) -> TimedJobs:
        def floor() -> None:
            shapes = collections.defaultdict(list)
            for shape in json.loads(inputs.coco.read_bytes())["annotations"]:
                shapes[shape["image_id"]].append(shape)

            def convert(index: int) -> None:
                mask = np.zeros(copy_image(inputs, index).shape[:2], np.uint8)
                for shape in shapes[index]:
                    cv2.fillPoly(
                        mask, np.int32(shape["segmentation"]).reshape(1, -1, 2), shape["category_id"]
                    )
                Image.fromarray(mask).convert("P").save(inputs.out / f"{index}.png", compress_level=3)

            map_in_thread_pool(convert, range(inputs.count))

        work = functools.partial(import_dataset, inputs.coco, inputs.out, unlabelled="void")
        return TimedJobs(work, floor, "decoding, copying, filling, PNG")

    def prepare_conversion(format_name: str, inputs: BenchmarkInputs) -> TimedJobs:
        def convert_frame(index: int) -> None:
            copy_image(inputs, index)
            with Image.open(inputs.masks[index]) as file:
                if format_name == "cvat-mask":
                    file.convert("RGB").save(inputs.out / f"{index}.png", compress_level=3)
                    return
                mask = np.asarray(file)
            annotations = []
            for class_id in np.flatnonzero(np.bincount(mask.ravel())):
                pixels = (mask == class_id).view(np.uint8)
                if format_name == "coco":
                    annotations.append(coco_mask.encode(np.asfortranarray(pixels))["counts"].decode())
                else:
                    contours = cv2.findContours(pixels, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
                    annotations += [
                        (contour / mask.shape[::-1]).round(6).ravel().tolist() for contour in contours
                    ]
            (inputs.out / f"{index}.json").write_text(json.dumps(annotations))

        encoding = {"coco": "RLE", "cvat-mask": "PNG", "yolo": "outer contours"}[format_name]
        work = functools.partial(convert_dataset, inputs.data, inputs.out, format=format_name)
        return TimedJobs(
            work,
            lambda: map_in_thread_pool(convert_frame, range(inputs.count)),
            f"decoding, copying, {encoding}",
        )

    def prepare_frame_extraction(options: list[str], inputs: BenchmarkInputs) -> TimedJobs:
        def floor() -> None:
            for index, frame in enumerate(read_video_frames(inputs.video)):
                if index % VIDEO_FPS == 0:
                    frame.to_image().save(inputs.out / f"{index}.jpg", quality=95)

        return TimedJobs(
            create_command_job("frames", inputs.video, "-o", inputs.out, *options), floor, "decoding, JPEG"
        )

    def prepare_calibration(inputs: BenchmarkInputs) -> TimedJobs:
        image_paths = list_files(args.chessboard, ag.media.images.IMAGE_SUFFIXES)
        count = 5 * inputs.count // args.frames
        image_paths = [image_paths[index * len(image_paths) // count] for index in range(count)]
        return TimedJobs(
            create_command_job(
                "calibrate",
                *image_paths,
                "--board",
                "{}x{}".format(*args.board),
                "-o",
                inputs.out / "camera.json",
            ),
            lambda: [find_corners(ag.data.read_image(image_path), args.board) for image_path in image_paths],
            f"finding {count} boards",
        )

    cli = "-m", "agriseg_cli"
    yield BenchmarkCase(
        "start --help",
        lambda _: TimedJobs(create_python_job(*cli, "--help"), create_python_job("-c", ""), "Python"),
        False,
    )
    yield BenchmarkCase(
        "start check", lambda inputs: TimedJobs(create_python_job(*cli, "check", inputs.data)), False
    )
    yield BenchmarkCase(
        "check",
        lambda inputs: TimedJobs(
            create_command_job("check", inputs.data),
            lambda: decode_images(inputs.image_paths + inputs.masks),
            "decoding",
        ),
    )
    yield BenchmarkCase("import masks", prepare_mask_import)
    yield BenchmarkCase("import COCO", prepare_coco_import)
    for format_name in ("coco", "cvat-mask", "yolo"):
        yield BenchmarkCase(f"convert {format_name}", functools.partial(prepare_conversion, format_name))
    yield BenchmarkCase("frames", functools.partial(prepare_frame_extraction, []))
    yield BenchmarkCase(
        "frames --camera", functools.partial(prepare_frame_extraction, ["--camera", "gopro-hero3"])
    )
    yield BenchmarkCase("frames --select", functools.partial(prepare_frame_extraction, ["--select", "10"]))
    if args.chessboard:
        yield BenchmarkCase("calibrate", prepare_calibration)


def list_tensorflow_cases() -> Iterator[BenchmarkCase]:
    import tensorflow as tf

    def prepare_labelling(inputs: BenchmarkInputs) -> TimedJobs:
        shutil.copytree(inputs.data / "images", inputs.out / "images")
        data = ag.data.load(inputs.data)
        mask = data.frames("train")[0].mask()

        def work() -> None:
            store = ag.labeling.AnnotationStore(inputs.out, data.classes)
            for frame in store.frames.values():
                store.read_labels(frame)
                store.write_labels(frame, mask)

        def floor() -> None:
            for image_path in inputs.image_paths:
                decode_image(image_path)
                ag.data.write_mask(inputs.out / f"{image_path.stem}.png", mask, data.classes)

        return TimedJobs(work, floor, "decoding, saving")

    def prepare_hinge(inputs: BenchmarkInputs) -> TimedJobs:
        data, rng = ag.data.load(inputs.data), np.random.default_rng(0)
        count = len(data.classes)
        masks = np.int32(
            [
                cv2.resize(f.mask(), (160, 80), interpolation=cv2.INTER_NEAREST)
                for f in data.frames("train")[:4]
            ]
        )
        unary = tf.Variable(
            np.float32(rng.normal(size=(*masks.shape, count)) - 2 * np.eye(256, count)[masks])
        )
        edges = tf.constant(1 - np.eye(count, dtype=np.float32)[None]), tf.ones((*masks.shape, 2, 1))

        @tf.function
        def step() -> tf.Tensor:
            with tf.GradientTape() as tape:
                loss = ag.losses.structured_hinge(masks, unary, *edges)
            return tape.gradient(loss, unary)

        # The hinge cuts an energy in which the true label costs one more.
        augmented_unary = unary + np.eye(256, count, dtype=np.float32)[masks]
        cut = tf.function(lambda: ag.ops.alpha_expansion(augmented_unary, *edges, present=masks != 255))
        step(), cut()
        steps = range(inputs.count // len(masks))
        return TimedJobs(
            lambda: [step().shape for _ in steps], lambda: [cut().shape for _ in steps], "the cut", warm=True
        )

    yield BenchmarkCase(
        "start Python API",
        lambda _: TimedJobs(
            create_python_job("-c", "import agriseg_tf"), create_python_job("-c", "import keras"), "Keras"
        ),
        False,
    )
    yield BenchmarkCase("label (open and save)", prepare_labelling)
    yield BenchmarkCase("structured_hinge and gradient", prepare_hinge)
    yield BenchmarkCase("demo", lambda inputs: TimedJobs(create_command_job("demo", "-o", inputs.out)), False)


def list_family_cases(name: str, backbone: str | None) -> Iterator[BenchmarkCase]:
    family = ag.models.FAMILIES[name]
    options = (
        {"backbone": backbone} if backbone and "backbone" in inspect.signature(family).parameters else {}
    )
    fit_options = {"shuffle": False, "verbose": 0}

    def prepare_model(inputs: BenchmarkInputs) -> tuple:
        data = ag.data.load(inputs.data)
        model = family(data.classes, class_frequencies=data.class_frequencies(), **options)
        model.prepare(data)
        return model, data

    def prepare_training(inputs: BenchmarkInputs) -> TimedJobs:
        def floor() -> None:
            model, data = prepare_model(inputs)
            model.fit(model.batches(data, "train"), validation_data=model.batches(data, "val"), **fit_options)

        flags = [f"--{key}={value}" for key, value in options.items()]
        work = create_command_job(
            "train", inputs.data, "-o", inputs.out, "--model", name, "--epochs", 1, *flags
        )
        return TimedJobs(work, floor, "prepare, bare fit")

    def prepare_fit(inputs: BenchmarkInputs) -> TimedJobs:
        model, data = prepare_model(inputs)
        batches = model.batches(data, "train")
        single_batch = batches.take(1).cache()
        model.fit(single_batch, **fit_options)
        # Until the next step the draws stay the same, so this caches the features that the timed epoch needs.
        for _ in batches:
            pass
        return TimedJobs(
            lambda: model.fit(batches, **fit_options),
            lambda: model.fit(single_batch.repeat(len(batches)), **fit_options),
            "steps on one batch",
            warm=True,
        )

    yield BenchmarkCase(f"train {name} (1 epoch)", prepare_training)
    yield BenchmarkCase(f"fit {name} (1 epoch)", prepare_fit)


def list_model_cases(path: str) -> Iterator[BenchmarkCase]:
    import keras
    import tensorflow as tf

    def create_bare_solver(model: object) -> Callable[[np.ndarray], object]:
        solve = tf.function(
            lambda images: model.solve_labels(model(images, training=False)), reduce_retracing=True
        )
        return lambda image: solve(image[None])

    def create_file_floor(images: Callable[[], Iterator[np.ndarray]]) -> tuple[Callable[[], None], str]:
        def floor() -> None:
            solve = create_bare_solver(ag.models.load(path))
            for image in images():
                solve(image)

        return floor, "loading, decoding, network, cut"

    def prepare_image_prediction(inputs: BenchmarkInputs) -> TimedJobs:
        work = create_command_job("predict", path, inputs.data / "images", "-o", inputs.out)
        return TimedJobs(work, *create_file_floor(lambda: map(decode_image, inputs.image_paths)))

    def prepare_video_prediction(inputs: BenchmarkInputs) -> TimedJobs:
        work = create_command_job("predict", path, inputs.video, "-o", inputs.out)
        return TimedJobs(
            work,
            *create_file_floor(
                lambda: (f.to_ndarray(format="rgb24") for f in read_video_frames(inputs.video))
            ),
        )

    def prepare_evaluation(inputs: BenchmarkInputs) -> TimedJobs:
        shutil.copytree(inputs.data, inputs.out / "test", copy_function=os.symlink)
        shutil.copy(inputs.data / "classes.csv", inputs.out)
        return TimedJobs(
            create_command_job("evaluate", path, inputs.out),
            *create_file_floor(lambda: map(decode_image, inputs.image_paths)),
        )

    def prepare_report(inputs: BenchmarkInputs) -> TimedJobs:
        plain_evaluation = prepare_evaluation(inputs).work
        return TimedJobs(
            create_command_job("evaluate", path, inputs.out, "-o", inputs.out / "report"),
            plain_evaluation,
            "`evaluate`",
        )

    def prepare_teaching(inputs: BenchmarkInputs) -> TimedJobs:
        def work() -> None:
            ag.teaching.taught(ag.data.load(inputs.data), ag.models.load(path))

        return TimedJobs(work, *create_file_floor(lambda: map(decode_image, inputs.image_paths)))

    def prepare_array_prediction(inputs: BenchmarkInputs) -> TimedJobs:
        model, size = ag.models.load(path), decode_image(inputs.image_paths[0]).shape[1::-1]
        images, solve = (
            np.stack([cv2.resize(decode_image(image_path), size) for image_path in inputs.image_paths]),
            create_bare_solver(model),
        )
        # Every shape of batch is traced beforehand.
        solve(images[0]), model.predict(images[: 4 + len(images) % 4], batch_size=4, verbose=0)
        work = functools.partial(model.predict, images, batch_size=4, verbose=0)
        return TimedJobs(work, lambda: [solve(image).shape for image in images], "network, cut", warm=True)

    def prepare_export(options: list[str], inputs: BenchmarkInputs) -> TimedJobs:
        return TimedJobs(
            create_command_job(
                "export", path, "-o", inputs.out, "--samples", inputs.data / "images", *options
            )
        )

    name = Path(path).name
    file = Path(path, "model.keras") if Path(path).is_dir() else path
    loading = TimedJobs(lambda: ag.models.load(path), lambda: keras.saving.load_model(file), "Keras's own")
    yield BenchmarkCase(f"load {name}", lambda _: loading, False)
    yield BenchmarkCase(
        f"save {name}",
        lambda inputs: TimedJobs(functools.partial(ag.models.load(path).save, inputs.out / "m.keras")),
        False,
    )
    yield BenchmarkCase(f"predict images {name}", prepare_image_prediction)
    yield BenchmarkCase(f"predict video {name}", prepare_video_prediction)
    yield BenchmarkCase(f"evaluate {name}", prepare_evaluation)
    yield BenchmarkCase(f"evaluate -o {name}", prepare_report)
    yield BenchmarkCase(f"taught by {name}", prepare_teaching)
    yield BenchmarkCase(f"model.predict {name}", prepare_array_prediction)
    for options in (["--solver", "op"], *(["--format", format] for format in ag.export.FORMATS)):
        yield BenchmarkCase(f"export {options[1]} {name}", functools.partial(prepare_export, options), False)
