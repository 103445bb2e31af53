"""The parser that vLLM's scripts give to `EngineArgs.add_cli_args`."""

import argparse
import sys
from typing import Any

from fulmen.server.command_line import undotted, with_dashes


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Also takes underscores in a flag's name, and dotted keys of JSON."""

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        try:
            words = undotted(with_dashes(sys.argv[1:] if args is None else args))
        except ValueError as error:
            self.error(str(error))
        return super().parse_args(words, namespace)
