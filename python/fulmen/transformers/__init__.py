"""Importing this gives transformers "fulmen" as an implementation of attention and of experts."""

import transformers

# Earlier releases describe masks in other terms, and 5.0's GPT-2 keeps its scale to itself.
if [int(part) for part in transformers.__version__.split(".")[:2]] < [5, 17]:
    raise ImportError(
        f"fulmen.transformers: transformers is {transformers.__version__}; expected 5.17 or later"
    )

from transformers.integrations.moe import ExpertsInterface

from fulmen.transformers._experts import experts_forward
from fulmen.transformers._forward import NAME, attention_forward
from fulmen.transformers._mask import make_mask
from fulmen.transformers._models import watch_models
from fulmen.transformers._patch import patch

__all__ = ["patch"]

transformers.AttentionInterface.register(NAME, attention_forward)
# For a name without a mask function, transformers drops the padding mask.
transformers.AttentionMaskInterface.register(NAME, make_mask)
ExpertsInterface.register(NAME, experts_forward)
watch_models()
