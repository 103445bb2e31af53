"""Puts the drop-ins under the names of the libraries that they stand in for."""

import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from importlib.metadata import Distribution, DistributionFinder, packages_distributions
from pathlib import Path
from types import ModuleType

from fulmen.compat import flash_attn, flash_attn_3

_NAMES = (
    "cuda_llm_ops",
    "flash_attn",
    "flash_attn.bert_padding",
    "flash_attn.flash_attn_interface",
    "flash_attn.layers",
    "flash_attn.layers.rotary",
    "flash_attn.ops",
    "flash_attn.ops.triton",
    "flash_attn.ops.triton.rotary",
    "flash_attn_3",
    "flash_attn_3.flash_attn_interface",
)


def install() -> None:
    """Makes `import flash_attn`, FlashAttention-3 and `cuda_llm_ops` give Fulmen's from now on.

    Raises RuntimeError if one of them has been imported already, as its users would keep it.
    """
    modules = {name: importlib.import_module(f"fulmen.compat.{name}") for name in _NAMES}
    modules["flash_attn_interface"] = flash_attn_3.flash_attn_interface
    for name, module in modules.items():
        if sys.modules.get(name) not in (None, module):
            raise RuntimeError(
                f"fulmen.compat.install: another {name} has been imported already; call install() "
                "before anything imports it"
            )
    if "flash_attn" not in sys.modules:
        _keep_the_originals_other_modules(modules)
    sys.modules.update(modules)
    if not any(isinstance(finder, _MetadataFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _MetadataFinder())
    _remind_transformers()
    _remind_diffusers()


def _keep_the_originals_other_modules(modules: dict[str, ModuleType]) -> None:
    original = importlib.util.find_spec("flash_attn")
    for root in (original and original.submodule_search_locations) or ():
        for name, module in modules.items():
            package, *folders = name.split(".")
            if package == "flash_attn" and hasattr(module, "__path__"):
                module.__path__ = [*module.__path__, os.path.join(root, *folders)]


def _remind_transformers() -> None:
    """It keeps what it has once found out about the installed packages."""
    if (checks := sys.modules.get("transformers.utils.import_utils")) is None:
        return
    for value in list(vars(checks).values()):
        if hasattr(type(value), "cache_clear"):
            value.cache_clear()
    if hasattr(checks, "PACKAGE_DISTRIBUTION_MAPPING"):  # 5.17 fills it on import.
        checks.PACKAGE_DISTRIBUTION_MAPPING.update(packages_distributions())


def _remind_diffusers() -> None:
    """It looks for the packages, and takes their functions, on import."""
    if (checks := sys.modules.get("diffusers.utils.import_utils")) is not None:
        for name, package in (("flash_attn", flash_attn), ("flash_attn_3", flash_attn_3)):
            vars(checks).update(
                {f"_{name}_available": True, f"_{name}_version": package.__version__}
            )
    if (dispatch := sys.modules.get("diffusers.models.attention_dispatch")) is not None:
        second, third = flash_attn.flash_attn_interface, flash_attn_3.flash_attn_interface
        vars(dispatch).update(
            _CAN_USE_FLASH_ATTN=True,
            _CAN_USE_FLASH_ATTN_3=True,
            flash_attn_func=second.flash_attn_func,
            flash_attn_varlen_func=second.flash_attn_varlen_func,
            _wrapped_flash_attn_forward=second._wrapped_flash_attn_forward,
            _wrapped_flash_attn_backward=second._wrapped_flash_attn_backward,
            flash_attn_3_func=third.flash_attn_func,
            flash_attn_3_varlen_func=third.flash_attn_varlen_func,
        )


class _Metadata(Distribution):
    """Many callers ask importlib.metadata for a version before they import the package."""

    def __init__(self, name: str, version: str, *other_modules: str) -> None:
        self.files_by_name = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
            "top_level.txt": "\n".join((name, *other_modules)),
        }

    def read_text(self, filename: str) -> str | None:
        return self.files_by_name.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path


class _MetadataFinder(DistributionFinder):
    def find_spec(self, *_: object, **__: object) -> ModuleSpec | None:
        """Leaves imports to the other finders."""
        return None

    def find_distributions(
        self, context: DistributionFinder.Context | None = None
    ) -> Iterator[Distribution]:
        wanted = context.name if context else None
        for distribution in (
            _Metadata("flash_attn", flash_attn.__version__),
            _Metadata("flash_attn_3", flash_attn_3.__version__, "flash_attn_interface"),
        ):
            if wanted is None or re.sub(r"[-.]", "_", wanted).lower() == distribution.name:
                yield distribution
