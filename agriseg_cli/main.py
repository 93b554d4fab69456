"""The `agriseg` command.

Each command is a module of `agriseg_cli.commands` with `add_arguments(parser)` and `run(args)`; the first line
of its docstring is its help. It imports the library inside `run`, so that `--help` returns immediately. An optional
`PARAMETER_FLAGS` maps the library's parameter names to the command's flags (see `FlagFormatter`).
"""

import argparse
import importlib
import io
import sys
import warnings
from collections.abc import Sequence

from agriseg_cli.messages import FlagFormatter
from agriseg_cli.startup import import_library

COMMANDS = (
    "demo",
    "check",
    "train",
    "evaluate",
    "predict",
    "export",
    "import",
    "convert",
    "calibrate",
    "frames",
    "label",
)


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of every command."""
    parser = argparse.ArgumentParser(
        prog="agriseg", description="Label every pixel that a farm vehicle sees."
    )
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"agriseg_cli.commands.{name.replace('import', 'import_')}")
        description = module.__doc__ or ""
        command = commands.add_parser(name, help=description.split("\n")[0], description=description)
        module.add_arguments(command)
        formatter = FlagFormatter(command, getattr(module, "PARAMETER_FLAGS", {}))
        command.set_defaults(run=module.run, message_formatter=formatter)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, by default the process's arguments, and return its exit status."""
    args = build_parser().parse_args(argv)
    # File and class names may contain characters that the terminal's encoding lacks.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Pillow warns about corrupt EXIF, which is harmless, and about large images, which the library rejects itself.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    import_library()
    from agriseg_tf.errors import DataError, UsageError
    from agriseg_tf.io.log import HANDLER

    HANDLER.setFormatter(args.message_formatter)
    try:
        args.run(args)
    except UsageError as error:
        return _report_error(args, error, 2)
    except (DataError, ImportError) as error:
        return _report_error(args, error, 1)
    except OSError as error:
        return _report_error(args, f"{error.filename}: {error.strerror}." if error.filename else error, 1)
    except KeyboardInterrupt:
        return _report_error(args, "interrupted.", 130)
    except Exception as error:
        # TensorFlow has its own error for a full disk or memory, and importing it only for that would be slow.
        if not isinstance(error, MemoryError) and type(error).__name__ != "ResourceExhaustedError":
            raise
        if "No space left on device" in str(error):
            return _report_error(args, f"{getattr(args, 'output', 'A file')}: No space left on device.", 1)
        return _report_error(args, f"out of memory or another resource. {str(error).strip()[-400:]}", 1)
    finally:
        HANDLER.setFormatter(None)
    return 0


def _report_error(args: argparse.Namespace, message: object, status: int) -> int:
    print(
        f"agriseg {args.command}: {args.message_formatter.translate_message(str(message))}", file=sys.stderr
    )
    return status
