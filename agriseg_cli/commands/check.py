"""List every error in a dataset directory, and summarize its contents."""

import argparse

from agriseg_cli import arguments

# The scribble warning refers to an option of `train`.
PARAMETER_FLAGS = {"fill_void=True": "--fill-void to `agriseg train`"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_data(parser)


def run(args: argparse.Namespace) -> None:
    from agriseg_tf.data import load
    from agriseg_tf.data.scribbles import get_scribble_warnings

    data = load(args.data, record=False)
    split_frequencies = [data.class_frequencies(split) for split in data.splits]
    sparse_counts = [sum(frame.coverage == "sparse" for frame in frames) for frames in data.splits.values()]
    rows = [
        ["", *data.splits],
        ["frames", *(str(len(frames)) for frames in data.splits.values())],
        *([["with sparse masks", *map(str, sparse_counts)]] if any(sparse_counts) else []),
        ["most common size", *("{}x{}".format(*data.get_most_common_size(split)) for split in data.splits)],
    ]
    for index, (name, role) in enumerate(zip(data.classes.names, data.classes.roles, strict=True)):
        cells = (
            f"{frequencies[index]:.2%}" if frequencies[index] else "–" for frequencies in split_frequencies
        )
        rows.append([f"{name} ({role})" if role else name, *cells])
    label_width = max(len(row[0]) for row in rows)
    for label, *row_cells in rows:
        print(label.ljust(label_width) + "".join(cell.rjust(12) for cell in row_cells))
    if bands := data.bands:
        for name, sample_type, (low, high) in zip(bands.names, bands.sample_types, bands.ranges, strict=True):
            print(f"Band {name}: {sample_type}, normalised from {low:g} to {high:g}")
        print(bands.describe_view())
    for warning in [*data.notes, *get_scribble_warnings(data)]:
        print(f"Warning: {args.message_formatter.translate_message(warning)}")
    print(f"{args.data} has no errors.")
