"""Small random checkpoints, written by transformers, and ways to edit them."""

import copy
import functools
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from fulmen import SamplingParams
from fulmen.llm.hub import Source

GPT2 = "openai-community/gpt2"

BOS, EOS, VOCABULARY = 256, 257, 300

_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
_LLAMA = _COMMON | {
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
_GPT = _COMMON | {"n_embd": 48, "n_head": 4, "n_layer": 2, "n_positions": 128}

transformers.logging.disable_progress_bar()


def random_model(family, **settings):
    """Weights large enough that every layer, norm and bias shows in the logits."""
    settings = (_GPT if family in ("gpt2", "codegen") else _LLAMA) | settings
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(settings))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if tensor.ndim >= 2:
                tensor.normal_(std=1.5 / config.hidden_size**0.5)
            else:
                tensor.normal_(mean=float(name.endswith(("weight", "scale"))), std=0.3)
            if family.startswith("gemma4") and "k_norm" in name:  # Nothing else scales its scores.
                tensor /= len(tensor) ** 0.5
        for name, tensor in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                tensor.normal_(std=0.3)
            elif name.endswith("layer_scalar"):
                tensor.uniform_(0.3, 1)
    return model


@functools.cache
def byte_tokenizer():
    """Token b is the byte b, and encoding puts BOS first."""
    visible = [b for b in range(256) if 33 <= b <= 126 or (161 <= b <= 255 and b != 173)]
    hidden = [b for b in range(256) if b not in visible]
    vocabulary = {chr(b): b for b in visible} | {chr(256 + i): b for i, b in enumerate(hidden)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", BOS)])
    return tokenizer


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", bos_token="<s>", eos_token="</s>")
    return folder


def save_reciter(folder, text):
    """A model whose greedy answer to any one token is `text`, and then EOS."""
    script = [*text.encode(), EOS]
    model = random_model("gpt2", n_embd=128, n_layer=1, tie_word_embeddings=False)
    with torch.no_grad():
        for tensor in model.parameters():
            tensor.zero_()
        model.transformer.wpe.weight.copy_(torch.eye(128))
        model.transformer.ln_f.weight.fill_(1)
        model.lm_head.weight[script, range(len(script))] = 10
    return save(model, folder)


def edit_json(path, *, without=(), **changes):
    settings = json.loads(path.read_text()) if path.exists() else {}
    kept = {key: value for key, value in settings.items() if key not in without}
    path.write_text(json.dumps(kept | changes))


def edit_weights(folder, edit):
    """`edit` changes the dict of tensors in place."""
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    path.unlink()
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)


def random_prompt(length, seed=0):
    return torch.randint(256, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def greedy(max_tokens, **options):
    return SamplingParams(**{"temperature": 0, "ignore_eos": True} | options, max_tokens=max_tokens)


def folder_of(name):
    try:
        return Source(name).folder(with_weights=True)
    except OSError as error:
        pytest.skip(str(error))
