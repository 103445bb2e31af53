"""Small transformers models that run on Fulmen, each beside its eager twins.

The accuracy rule applies to whole models: against eager attention in float64, the error is at most
twice that of eager attention in the same dtype (three times for gradients), plus a rounding step.
"""

import copy

import torch
import transformers
from accuracy import assert_within, errors, largest_finite, rounding_step

import fulmen.transformers

SIZES = {"vocab_size": 50, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"initializer_range": 0.15, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
LLAMA = {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 16}
NO_DROPOUT = {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "n_inner": 32}
FAMILIES = {
    "gpt2": NO_DROPOUT | {"scale_attn_by_inverse_layer_idx": True},
    "llama": LLAMA,
    "mistral": LLAMA | {"sliding_window": 5},
    "gemma2": LLAMA | {"sliding_window": 5, "attn_logit_softcapping": 0.5},
    "gpt_oss": LLAMA | {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
    "codegen": NO_DROPOUT | {"rotary_dim": 8},
    "gptj": NO_DROPOUT | {"rotary_dim": 8},
    "bert": {"intermediate_size": 32, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0},
}
# Those with softcap or sinks.
WITH_SCORE_OPTIONS = ("gemma2", "gpt_oss")
DELTA_NET = {
    **{"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16},
    **{"linear_num_key_heads": 1, "linear_num_value_heads": 2},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 32},
    **{"layer_types": ["linear_attention", "full_attention"], "initializer_range": 0.2},
}


def build(family, implementation, **changes):
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes)
    kind = "AutoModelForMaskedLM" if family == "bert" else "AutoModelForCausalLM"
    options = {"experts_implementation": "eager"} if family == "gpt_oss" else {}
    auto = getattr(transformers, kind)
    return auto.from_config(config, attn_implementation=implementation, **options).eval()


def delta_net_pair(model_type, device):
    """An eager model with a gated delta net, and a patched copy."""
    extra = {"mlp_only_layers": [0, 1]} if model_type == "qwen3_next" else {}
    config = transformers.AutoConfig.for_model(model_type, **DELTA_NET, **extra)
    eager = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    eager.model.layers[0].linear_attn.A_log.data.fill_(-3)  # So that the state remembers.
    return eager.to(device), fulmen.transformers.patch(copy.deepcopy(eager))


def keep_mask_finite(module, arguments, keywords):
    """Some eager layers take the softmax in float32, where a padded row would become NaN."""
    mask = keywords.get("attention_mask")
    if isinstance(mask, torch.Tensor) and mask.dtype == torch.float64:
        keywords["attention_mask"] = mask.clamp(min=torch.finfo(torch.float32).min)
    return arguments, keywords


class Twins:
    def __init__(self, target, family, **changes):
        self.dtype = torch.float16 if target.on_gpu else torch.float32
        self.eager = build(family, "eager", **changes).to(target.device, self.dtype)
        self.exact = copy.deepcopy(self.eager).double()
        for module in self.exact.modules():
            module.register_forward_pre_hook(keep_mask_finite, with_kwargs=True)
        if family in ("codegen", "gptj"):
            self.ours = fulmen.transformers.patch(copy.deepcopy(self.eager))
        else:
            self.ours = build(family, "fulmen", **changes).to(target.device, self.dtype)
            self.ours.load_state_dict(self.eager.state_dict())

    def check(self, run, run_eager=None):
        """`run(model)` gives tensors by name. The eager models may be run another way."""
        __tracebackhide__ = True
        run_eager = run_eager or run
        ours, eager, exact = run(self.ours), run_eager(self.eager), run_eager(self.exact)
        assert ours.keys() == exact.keys()
        for name, truth in exact.items():
            truth = truth.detach().double()
            eager_error = largest_finite(errors(eager[name], truth))
            step = rounding_step(self.dtype, largest_finite(truth))
            assert_within(
                name, ours[name], truth, (3 if name == "grad" else 2) * eager_error + step
            )


def with_gradients(model, logits):
    """The logits, [tokens, vocabulary], and every gradient of a loss on them."""
    model.zero_grad()
    labels = torch.arange(len(logits), device=logits.device) % logits.shape[1]
    torch.nn.functional.cross_entropy(logits, labels).backward()
    gradients = [x.grad.flatten() for x in model.parameters() if x.grad is not None]
    return {"logits": logits, "grad": torch.cat(gradients)}
