"""Puts the drop-ins under the names of the libraries that they stand in for."""

import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path

from fulmen.compat import cuda_llm_ops, flash_attn

_MODULES = {
    "flash_attn": flash_attn,
    "flash_attn.bert_padding": flash_attn.bert_padding,
    "flash_attn.flash_attn_interface": flash_attn.flash_attn_interface,
    "cuda_llm_ops": cuda_llm_ops,
}


def install() -> None:
    """Makes `import flash_attn` and `import cuda_llm_ops` give Fulmen's, in this process.

    Raises RuntimeError if either name has been imported already, as its users would keep it.
    """
    for name, module in _MODULES.items():
        if sys.modules.get(name) not in (None, module):
            raise RuntimeError(
                f"fulmen.compat.install: another {name} has been imported already; call install() "
                "before anything imports it"
            )
    sys.modules.update(_MODULES)
    if not any(isinstance(finder, _MetadataFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _MetadataFinder())


class _Metadata(Distribution):
    """Many callers ask importlib.metadata for flash_attn's version before they import it."""

    def read_text(self, filename: str) -> str | None:
        fields = f"Metadata-Version: 2.1\nName: flash_attn\nVersion: {flash_attn.__version__}\n"
        return {"METADATA": fields, "top_level.txt": "flash_attn\n"}.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path


class _MetadataFinder(DistributionFinder):
    def find_spec(self, *_: object, **__: object) -> ModuleSpec | None:
        """Leaves imports to the other finders."""
        return None

    def find_distributions(
        self, context: DistributionFinder.Context | None = None
    ) -> Iterator[Distribution]:
        name = context.name if context else None
        if name is None or re.fullmatch(r"flash[-_.]attn", name, re.IGNORECASE):
            yield _Metadata()
