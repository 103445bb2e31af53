"""Finds a model's files: in a folder, or on the Hugging Face hub."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fulmen import _core
from fulmen.llm.files import read_settings

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "quantize_config.json",
    "quant_config.json",
    "adapter_config.json",
    _INDEX,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
)
ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")


class Source:
    """A folder, or a repository of which only the files that are needed get downloaded."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        revision: str | None = None,
        download_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._name = os.fspath(name)
        self._revision = revision
        self._download_dir = None if download_dir is None else os.fspath(download_dir)
        path = Path(os.path.expanduser(name))
        self._folder = path if self._name and path.is_dir() else None
        if path.is_file():
            raise NotADirectoryError(f"{path} is a file; expected the folder that holds it")
        is_path = not isinstance(name, str) or name.startswith((".", "/", "~"))
        if self._folder is None and is_path:
            raise FileNotFoundError(f"there is no folder {path}")

    def folder(self, *, with_weights: bool, overrides: str = "", is_drafter: bool = False) -> Path:
        """Where the configs and the tokenizer lie, and if asked for, the weights."""
        folder = self._folder or self._download(_SMALL_FILES, self._revision, show_progress=False)
        for path in (folder / name for name in _SMALL_FILES):
            if path.is_symlink() and not path.exists():  # It would pass for a file left out.
                raise FileNotFoundError(f"{path} is a link to {path.readlink()}, which is missing")
        if self._folder or not with_weights:
            return folder
        if not is_drafter:
            _core.check_family(os.fsencode(folder), overrides)  # Before gigabytes are fetched.
        shards = read_settings(folder / _INDEX).get("weight_map")
        sharded = sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else [_SINGLE]
        if not all((folder / name).is_file() for name in sharded):
            self._complete(folder, [_SINGLE])
            # As in transformers, the single file wins over an index that doesn't list it.
            if _SINGLE in sharded or not (folder / _SINGLE).is_file():
                self._complete(folder, sharded)
        if not (folder / _SINGLE).is_file() and not (folder / _INDEX).is_file():
            raise ValueError(
                f"found no safetensors weights for {self._name}. Pickled weights can run code when "
                "read; if you trust them, convert them with transformers: AutoModelForCausalLM"
                f".from_pretrained({self._name!r}).save_pretrained(FOLDER), and save the tokenizer "
                "there too"
            )
        return folder

    @property
    def is_local(self) -> bool:
        return self._folder is not None

    def adapter(self) -> Path:
        """Where a LoRA adapter's files lie."""
        return self._folder or self._download(ADAPTER_FILES, self._revision, show_progress=False)

    def _complete(self, folder: Path, names: Sequence[str]) -> None:
        """Downloads the files that a snapshot lacks, from its commit: the branch may have moved."""
        if missing := [name for name in names if not (folder / name).is_file()]:
            patterns = ["config.json", *map(glob.escape, missing)]
            self._download(patterns, folder.name, show_progress=True)

    def _download(self, names: Sequence[str], revision: str | None, *, show_progress: bool) -> Path:
        import huggingface_hub
        from huggingface_hub.utils.tqdm import tqdm

        class Hidden(tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

        try:
            folder = huggingface_hub.snapshot_download(
                self._name,
                revision=revision,
                cache_dir=self._download_dir,
                allow_patterns=list(names),
                tqdm_class=None if show_progress else Hidden,
            )
        except Exception as error:  # Those of its HTTP library and of Xet come through.
            reason = " ".join(str(error).split()) or type(error).__name__
            message = f"{self._name!r} is not a folder, and the hub didn't give it: {reason}"
            raise OSError(message) from error
        return Path(folder)
