"""Label frames in the browser, by painting with proposals or by answering questions.

DIR is an output of `agriseg frames`, a directory of images, or a dataset. Every edit is saved immediately, as a mask
that `agriseg train DIR` reads.
"""

import argparse
import os
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

from agriseg_cli.arguments import print_warning
from agriseg_cli.source_arguments import add_corrected_arguments
from agriseg_cli.startup import open_model, start_tensorflow


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", type=Path, help="the frames to label")
    parser.add_argument(
        "--classes",
        metavar="FILE",
        type=Path,
        help="a table of id,name,color,role (default: DIR/classes.csv, else the model's, else the page asks)",
    )
    parser.add_argument(
        "--model",
        metavar="MODEL",
        help="start from this model's labels: a run, a .keras file or a bundled model",
    )
    parser.add_argument(
        "--mapping",
        metavar="FILE",
        type=Path,
        help="a table of source,group: DIR's class for each of the model's",
    )
    add_corrected_arguments(parser)
    start_page = parser.add_mutually_exclusive_group()
    start_page.add_argument(
        "--ask", action="store_true", help="label single pixels that the page chooses, with one key each"
    )
    start_page.add_argument("--frame", metavar="NAME", help="open this frame: its name, or its image's path")
    parser.add_argument(
        "--port", metavar="N", type=parse_port, default=8765, help="0 takes any free port (default: 8765)"
    )


def parse_port(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"must be an integer from 0 to 65535, not '{text}'")
    return int(text)


def run(args: argparse.Namespace) -> None:
    # Set before NumPy loads. The matrices here are small, and idle BLAS threads would spin on the browser's cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from agriseg_tf.classes import ClassSet
    from agriseg_tf.errors import UsageError
    from agriseg_tf.mapping import read_mapping

    if args.mapping and not args.model:
        raise UsageError("--mapping matches a model's classes to the dataset's, so it needs --model.")
    classes, mapping = ClassSet.read(args.classes) if args.classes else None, read_mapping(args.mapping)
    start_tensorflow()
    from agriseg_tf.labeling import AnnotationStore, LabelServer
    from agriseg_tf.labeling.active_learning import require_unfinished_frames
    from agriseg_tf.labeling.session import format_train_command
    from agriseg_tf.teaching.starting_model import StartingModel, is_bundled_model

    model = open_model(args) if args.model else None
    store = AnnotationStore(args.directory, classes, default_classes=None if model is None else model.classes)
    first_frame = store.find_frame(args.frame) if args.frame else None
    if args.ask:
        require_unfinished_frames(store)
    if args.model and is_bundled_model(args.model):
        # The recorded mapping follows the renames that were made in the page.
        if not mapping and store.starting_model and store.starting_model.name == args.model:
            mapping = store.starting_model.mapping
        store.starting_model = StartingModel(args.model, mapping)
    elif args.model and args.ask:
        print_warning(
            "This model proposes labels when you paint. Only a bundled model also guides the questions."
        )
    with LabelServer(store, model, args.port, mapping=mapping, corrected=args.corrected) as server:
        for warning in store.get_warnings() + server.session.get_model_warnings():
            print_warning(warning)
        url = (
            server.query_url if args.ask else server.get_frame_url(first_frame) if first_frame else server.url
        )
        print(f"Open {url} to label {args.directory}. Ctrl+C stops.", flush=True)
        with suppress(KeyboardInterrupt):
            server.serve_forever()
    state_counts = Counter(frame.state for frame in store.frames.values())
    print(
        f"\nFrames: {state_counts['done']} done and {state_counts['started']} started, of {len(store.frames)}."
    )
    if store.has_masks:
        print(f"To train on them: {format_train_command(store)}")
