"""Writes checkpoints with weights in groups of integers, as AWQ and GPTQ do."""

import zlib

import torch
from checkpoints import edit_json, edit_weights, save

AWQ = {"quant_method": "awq", "group_size": 64}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
ACT_ORDER = GPTQ | {"group_size": 64, "desc_act": True}


def packed(codes, bits, order=None):
    """Along the last axis, from the lowest bits of an int32 up."""
    fields = codes.long().unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(-1).int()


def rounded(weight, bits, groups):
    """Codes, scales and zero points, and what they stand for. Some zero points are 0."""
    n, top = len(weight), 2**bits - 1
    shape = (n, groups.max() + 1)
    scales = (weight.std() * (3 + torch.rand(shape)) / top).half()
    zeros = torch.where(torch.rand(shape) < 0.02, 0, top // 2 + torch.randint(-1, 3, shape))
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups].float()


def groups_of(inputs, group_size, seed=None):
    groups = torch.arange(inputs) // (inputs if group_size == -1 else group_size)
    if seed is None:
        return groups
    return groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(seed))]


def as_awq(weight, _, group_size):
    codes, scales, zeros, numbers = rounded(weight, 4, groups_of(weight.shape[1], group_size))
    qweight, qzeros = (packed(x.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for x in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, numbers


def as_gptq(weight, seed, bits, group_size, desc_act=False, checkpoint_format="gptq"):
    groups = groups_of(weight.shape[1], group_size, seed if desc_act else None)
    codes, scales, zeros, numbers = rounded(weight, bits, groups)
    qzeros = packed(zeros.T - int(checkpoint_format == "gptq"), bits)
    stored = {"qweight": packed(codes, bits).T, "qzeros": qzeros, "scales": scales.T}
    return stored | {"g_idx": groups.int()}, numbers


def save_integers(model, root, quant_method, **settings):
    """Layers that have the same inputs get the same order of them, as calibration gives."""
    folder, plain, numbers = save(model, root / "quantized"), save(model, root / "plain"), {}

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith(("_proj.weight", "qkvz.weight"))]:
            *owner, layer, _ = name.split(".")
            seed = zlib.crc32(f"{owner}{layer in ('o_proj', 'out_proj', 'down_proj')}".encode())
            convert = as_awq if quant_method == "awq" else as_gptq
            stored, numbers[name] = convert(tensors.pop(name), seed, **settings)
            for key, value in stored.items():
                tensors[name.removesuffix("weight") + key] = value.contiguous()

    edit_weights(folder, quantize)
    edit_weights(plain, lambda tensors: tensors.update(numbers))
    config = {"quant_method": quant_method, "bits": 4} | settings
    edit_json(folder / "config.json", quantization_config=config)
    return folder, plain
