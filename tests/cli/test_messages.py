import argparse

import pytest

from agriseg_cli.messages import FlagFormatter
from agriseg_cli.source_arguments import add_corrected_arguments


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Pass `overwrite=True`.", "Pass --overwrite."),
        ("`corrected=True` or `corrected=False`", "--corrected or --raw"),
        ("`image_size` or `image_size=(252, 336)`", "--image-size or --image-size 252x336"),
        ('`format="onnx"` into `folder`', "--format onnx into -o"),
        ("`unknown=1` and `agriseg check`", "`unknown=1` and `agriseg check`"),
    ],
)
def test_parameters_become_flags(message, expected):
    parser = argparse.ArgumentParser()
    parser.add_argument("--overwrite", action="store_true")
    parser.add_argument("--image-size")
    parser.add_argument("--format")
    add_corrected_arguments(parser)
    assert FlagFormatter(parser, {"folder": "-o"}).translate_message(message) == expected
