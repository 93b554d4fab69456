"""Translation of the Python parameters that library messages name into the flags of a command."""

import argparse
import logging
import re
from collections.abc import Mapping

# Such as `overwrite=True`, `image_size` or `format="onnx"`.
_PARAMETER = re.compile(r"`(?P<name>[a-z_]+)(?:=(?P<value>[^`]+))?`")


class FlagFormatter(logging.Formatter):
    """Rewrites parameters in backticks as flags, in error messages and log records.

    Args:
        parser: The command's parser. A parameter matches the option with the same `dest`.
        parameter_flags: The flag for each parameter whose name differs from its option's. A key may also be a
            parameter with its value, such as "temporal=False".
    """

    def __init__(self, parser: argparse.ArgumentParser, parameter_flags: Mapping[str, str]) -> None:
        super().__init__()
        self._flags: dict[str, str] = {}
        for action in parser._actions:
            if action.option_strings:
                flag = action.option_strings[-1]
                self._flags.setdefault(action.dest, flag)
                if action.nargs == 0:
                    self._flags[f"{action.dest}={action.const}"] = flag
        self._flags.update(parameter_flags)

    def translate_message(self, message: str) -> str:
        """Return `message` with flags in place of parameters. Parameters that have no flag are unchanged."""
        return _PARAMETER.sub(self._translate_parameter, message)

    def format(self, record: logging.LogRecord) -> str:
        return self.translate_message(super().format(record))

    def _translate_parameter(self, match: re.Match[str]) -> str:
        if flag := self._flags.get(match[0].strip("`")):
            return flag
        if flag := self._flags.get(match["name"]):
            value = re.sub(r"^\((\d+), (\d+)\)$", r"\1x\2", match["value"].strip("\"'"))
            return f"{flag} {value}"
        return match[0]
