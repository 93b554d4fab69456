import doctest
import importlib
import re
from pathlib import Path

import pytest

from agriseg_cli.main import build_parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES_WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("agriseg_tf/**/*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


def get_command_parsers():
    return build_parser()._subparsers._group_actions[0].choices


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_reference_lists_every_option():
    lines = (ROOT / "docs/reference.md").read_text().splitlines()
    for name, parser in get_command_parsers().items():
        (row,) = (line for line in lines if re.match(rf"\| `{name}[ `][^|]*\|[^|]*\|[^|]*\|$", line))
        options = set(parser._option_string_actions) - {"-h", "-o", "--help", "--output", "--overwrite"}
        assert set(re.findall(r"--[a-z-]+", row)) == options


@pytest.mark.parametrize("module", MODULES_WITH_EXAMPLES)
def test_examples_in_docstrings_run(module):
    results = doctest.testmod(importlib.import_module(module))
    assert results.attempted and not results.failed
