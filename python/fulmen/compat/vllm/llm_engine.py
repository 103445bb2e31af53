"""The parts inside vLLM's `LLM` that trainers reach for."""

from types import SimpleNamespace

import fulmen
from fulmen.llm.weights import Weights


class LLMEngine:
    """Weights go to `model_executor.driver_worker.model_runner`, or to its `model`."""

    def __init__(self, llm: fulmen.LLM) -> None:
        self._llm = llm

    @property
    def model_executor(self) -> SimpleNamespace:
        model = SimpleNamespace(load_weights=self._llm.update_weights)
        runner = SimpleNamespace(model=model, reload_weights=self.reload_weights)
        return SimpleNamespace(driver_worker=SimpleNamespace(model_runner=runner))

    def reload_weights(
        self,
        weights_iterator: "Weights | None" = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        """By default, those that the model was loaded from."""
        if not is_checkpoint_format:
            raise ValueError("is_checkpoint_format is False; expected a checkpoint's tensors")
        folder = weights_path or self._llm.folder
        self._llm.update_weights(folder if weights_iterator is None else weights_iterator)

    def is_sleeping(self) -> bool:
        return self._llm.is_sleeping()

    def reset_encoder_cache(self) -> None:
        """There is none: models run as their text model."""
