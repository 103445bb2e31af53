"""vLLM's way to name an adapter."""

from dataclasses import dataclass

import fulmen


@dataclass(frozen=True)
class LoRARequest:
    """The files at `lora_path` alone say which weights a request gets, whatever its id has stood
    for before. So every request behaves as with `load_inplace`."""

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    base_model_name: str | None = None
    load_inplace: bool = False

    def __post_init__(self) -> None:
        if not self.lora_path:
            raise ValueError("lora_path is empty; expected a folder or a hub name")

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return self.lora_path

    def for_fulmen(self) -> fulmen.LoRARequest:
        return fulmen.LoRARequest(self.lora_name, self.lora_path)
