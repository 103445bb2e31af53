"""Writes quantised checkpoints, each beside a plain one with the numbers that it stands for."""

import copy
import math

import pytest
import torch
from checkpoints import edit_json, edit_weights, random_model, save
from logits import all_logprobs, check_accuracy, reference_logits
from products import FP8
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import fulmen

WIDE = {"hidden_size": 256, "intermediate_size": 384}
MOE = {"hidden_size": 64, "moe_intermediate_size": 96, "num_experts": 3, "num_experts_per_tok": 3}
FORMATS = ["fp8", "int8", "mxfp4", "nvfp4"]
BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}


def check_same_model(folder, plain, dtype=torch.float32, **options):
    """`plain` holds the numbers that the quantised weights stand for."""
    options = {"dtype": str(dtype).removeprefix("torch."), "fp8_activations": False} | options
    tokens, ours = all_logprobs(folder, **options)
    exact = reference_logits(plain, torch.float64, tokens)
    check_accuracy(ours, reference_logits(plain, dtype, tokens), exact, dtype)


def save_twice(model, root, convert, **settings):
    """`convert(weight)` gives a layer's stored tensors, by suffix, and what they stand for."""
    numbers = {}

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            stored, numbers[name] = convert(tensors.pop(name))
            tensors |= {name.removesuffix("weight") + key: value for key, value in stored.items()}

    folder, plain = save(model, root / "quantized"), save(model, root / "plain")
    edit_weights(folder, quantize)
    edit_weights(plain, lambda tensors: tensors.update(numbers))
    edit_json(folder / "config.json", **settings)
    return folder, plain


def in_blocks(weight, exponents=False):
    n, k = weight.shape
    scales = torch.randint(-11, -8, (math.ceil(n / 128), math.ceil(k / 128))).exp2()
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:n, :k]
    values = (weight / spread).clamp(-448, 448).to(FP8)
    scales = scales.to(torch.float8_e8m0fnu) if exponents else scales
    return {"weight": values, "weight_scale_inv": scales}, values.float() * spread


def written_by_compressed_tensors(model, scheme, root):
    tensors = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import apply_quantization_config, fake_quantize, utils

    plain = copy.deepcopy(model)
    config = tensors.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for name, layer in model.named_modules():
        if not hasattr(layer, "weight_scale"):
            continue
        weight, rule, shared = layer.weight.data, layer.quantization_scheme.weights, None
        rows, columns = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
        largest = weight.abs().view(rows, len(weight) // rows, columns, -1).amax((1, 3))
        if hasattr(layer, "weight_global_scale"):
            shared = layer.weight_global_scale.data = utils.generate_gparam(
                weight.min(), weight.max()
            )
        scale, zero = utils.calculate_qparams(-largest, largest, rule, shared)
        if rule.type == "int":  # As in a 16-bit model.
            scale = scale.half()
        scale = layer.weight_scale.data = scale.view_as(layer.weight_scale).float()
        zero = zero.view_as(scale)
        if not rule.symmetric:
            zero = layer.weight_zero_point.data = zero + torch.randint_like(zero, -2, 3)
        plain.get_submodule(name).weight.data = fake_quantize(
            weight, scale, zero, rule, global_scale=shared
        )
    compressor = tensors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    folder = save(model, root / "quantized")
    compressor.update_config(folder)
    return folder, save(plain, root / "plain")


def save_gpt_oss_in_mxfp4(root):
    numbers = {}

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            values, _, scales = fulmen.quantize(tensors.pop(name).mT, "mxfp4")
            blocks = values.unflatten(-1, (-1, 16))
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            numbers[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    sizes = {
        "hidden_size": 64,
        "intermediate_size": 160,
        "num_local_experts": 4,
        "num_experts_per_tok": 4,
    }
    model = random_model("gpt_oss", **sizes)
    folder, plain = save(model, root / "quantized"), save(model, root / "plain")
    edit_weights(folder, quantize)
    edit_weights(plain, lambda tensors: tensors.update(numbers))
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder, plain
