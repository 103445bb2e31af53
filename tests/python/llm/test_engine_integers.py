"""AWQ, GPTQ and compressed-tensors checkpoints of integers in groups, and int4 rounded at load."""

import json
import math

import pytest
import torch
from checkpoints import edit_json, edit_weights, greedy, random_model, save
from integer_checkpoints import (
    ACT_ORDER,
    AWQ,
    GPTQ,
    as_gptq,
    groups_of,
    rounded,
    save_integers,
)
from logits import all_logprobs
from quantized_checkpoints import check_same_model, save_twice, written_by_compressed_tensors

import fulmen
from fulmen import LLM

pytestmark = pytest.mark.filterwarnings("error:.*has no place for")

SIZES = {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1}
MOE = SIZES | {"moe_intermediate_size": 192, "num_experts": 3, "num_experts_per_tok": 3}
Q = "model.layers.0.self_attn.q_proj"


SCHEMES = {
    "awq": AWQ,
    "gptq": GPTQ,  # An expert's last group is short.
    "gptq v2, 8 bits": GPTQ | {"bits": 8, "group_size": 32, "checkpoint_format": "gptq_v2"},
    "gptq, whole rows": GPTQ | {"bits": 8, "group_size": -1, "desc_act": True},
    "gptq, desc_act": ACT_ORDER,
}


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_awq_and_gptq_load_with_no_option(llms_on_target, family, scheme, tmp_path):
    model = random_model(family, **MOE if family == "qwen3_moe" else SIZES)
    folders = save_integers(model, tmp_path, **SCHEMES[scheme])
    check_same_model(*folders)
    if llms_on_target.on_gpu or scheme == "awq":
        check_same_model(*folders, torch.float16)


@pytest.mark.parametrize("scheme", [AWQ, ACT_ORDER], ids=["awq", "desc_act"])
def test_fused_layers_are_cut_inside_their_words(scheme, tmp_path):
    heads = {"num_attention_heads": 16, "num_key_value_heads": 1, "hidden_size": 192}
    check_same_model(*save_integers(random_model("phi3", **SIZES | heads), tmp_path, **scheme))


def test_a_tensor_that_is_loaded_in_several_blocks(tmp_path):
    """A block has 2^20 words."""
    model = random_model("llama", **SIZES | {"hidden_size": 64, "intermediate_size": 2**16 + 128})
    folder, plain = save_integers(model, tmp_path, **ACT_ORDER | {"bits": 8})
    torch.testing.assert_close(all_logprobs(folder), all_logprobs(plain), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("family", "scheme"), [("qwen2", "W4A16"), ("qwen2", "W4A16_ASYM"), ("llama", "W8A16")]
)
def test_what_compressed_tensors_packs_loads_as_it_is(family, scheme, tmp_path):
    folder, plain = written_by_compressed_tensors(random_model(family, **SIZES), scheme, tmp_path)
    check_same_model(folder, plain)
    with LLM(folder, quantization="compressed-tensors") as llm, LLM(plain) as whole:
        assert llm.info.quantization == f"int{scheme[1]}"
        assert llm.info.weight_bytes < whole.info.weight_bytes / 2


@pytest.mark.parametrize("bits", [4, 8])
def test_compressed_tensors_experts_with_an_order_of_inputs(bits, tmp_path):
    helpers = pytest.importorskip("compressed_tensors.compressors.pack_quantized.helpers")

    def convert(weight):
        groups = groups_of(weight.shape[1], 64, seed=0)
        codes, scales, zeros, numbers = rounded(weight, bits, groups)
        codes, zeros = ((x - 2 ** (bits - 1)).char() for x in (codes, zeros))
        stored = {
            "weight_packed": helpers.pack_to_int32(codes, bits),
            "weight_zero_point": helpers.pack_to_int32(zeros, bits, packed_dim=0),
            "weight_shape": torch.tensor(weight.shape),
        }
        return stored | {"weight_scale": scales, "weight_g_idx": groups.int()}, numbers

    weights = {"num_bits": bits, "group_size": 64, "symmetric": False, "actorder": "group"}
    model = random_model("qwen3_moe", **MOE)
    check_same_model(*save_twice(model, tmp_path, convert, quantization_config=packing(**weights)))


@pytest.mark.parametrize(
    ("family", "sizes", "scheme"),
    [
        ("qwen3_moe", MOE, ACT_ORDER),
        # A rank has 80 inputs of the attention's output, which cuts a group at no multiple of 32.
        ("llama", SIZES | {"hidden_size": 160}, AWQ | {"group_size": 32}),
        ("llama", SIZES, None),
    ],
    ids=["desc_act", "awq", "rounded at load"],
)
def test_shards_may_cut_groups(family, sizes, scheme, tmp_path):
    model, options = random_model(family, **sizes), {} if scheme else {"quantization": "int4"}
    folder = save_integers(model, tmp_path, **scheme)[0] if scheme else save(model, tmp_path)
    sharded = all_logprobs(folder, tensor_parallel_size=2, **options)
    torch.testing.assert_close(sharded, all_logprobs(folder, **options), rtol=0, atol=1e-4)


def test_a_plain_checkpoint_is_rounded_as_quantize_rounds_it(llms_on_target, tmp_path):
    def convert(weight):
        group = math.gcd(weight.shape[1], 128)
        return {"weight": weight}, fulmen.quantize(weight, "int4", group).dequantize()

    folders = save_twice(random_model("qwen3_moe", **MOE), tmp_path, convert)
    check_same_model(*folders, torch.float16, quantization="int4")


@pytest.fixture
def gptq(tmp_path):
    return save_integers(random_model("llama", **SIZES), tmp_path, **ACT_ORDER)


def test_vllm_s_names_are_for_checkpoints_that_are_quantised(gptq):
    for name in ("gptq", "gptq_marlin", "int4"):
        with LLM(gptq[0], quantization=name) as llm:
            assert llm.info.quantization == "int4"
    with LLM(gptq[0], load_format="dummy") as llm:
        assert llm.info.quantization == "int4"
    with pytest.raises(ValueError, match=r"quantization is 'awq_marlin'; .* is not quantised"):
        LLM(gptq[1], quantization="awq_marlin")


def test_the_order_of_inputs_outlasts_sleep_and_no_update_changes_it(gptq):
    with LLM(gptq[0], enable_prefix_caching=False) as llm:
        before = llm.generate("Hello", greedy(8, logprobs=0))[0].logprobs
        llm.sleep(level=2)
        llm.wake_up()
        llm.update_weights(gptq[0])
        assert llm.generate("Hello", greedy(8, logprobs=0))[0].logprobs == before
        with pytest.raises(ValueError, match=f"{Q}.g_idx has changed"):
            llm.update_weights([(f"{Q}.g_idx", groups_of(256, 64).int())])


def test_an_update_may_not_change_what_the_zero_points_mean(gptq):
    file = gptq[0] / "config.json"
    settings = json.loads(file.read_text())["quantization_config"]
    with LLM(gptq[0]) as llm:
        edit_json(file, quantization_config=settings | {"checkpoint_format": "gptq_v2"})
        with pytest.raises(
            ValueError, match=r"quantization_config has another .*checkpoint_format"
        ):
            llm.update_weights(gptq[0])


def test_older_checkpoints_have_their_settings_apart_and_biases_of_zeros(gptq, tmp_path):
    edit_json(gptq[0] / "config.json", without=["quantization_config"])
    edit_json(gptq[0] / "quantize_config.json", bits=4, group_size=64, desc_act=True)
    edit_weights(gptq[0], lambda tensors: tensors.update({f"{Q}.bias": torch.zeros(256)}))
    check_same_model(*gptq)
    awq = save_integers(random_model("llama", **SIZES), tmp_path / "awq", **AWQ)
    edit_json(awq[0] / "config.json", without=["quantization_config"])
    edit_json(awq[0] / "quant_config.json", w_bit=4, q_group_size=64, version="GEMM")
    check_same_model(*awq)


def test_layers_may_have_bits_and_groups_of_their_own_and_the_head_too(gptq):
    folder, plain = gptq
    numbers = {}

    def quantize(tensors):
        stored, numbers["lm_head.weight"] = as_gptq(tensors.pop("lm_head.weight"), 0, 8, 32, True)
        tensors |= {f"lm_head.{key}": value.contiguous() for key, value in stored.items()}

    edit_weights(folder, quantize)
    edit_weights(plain, lambda tensors: tensors.update(numbers))
    check_same_model(folder, plain)


def packing(**weights):
    usual = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"g": {"weights": usual | weights}},
    }


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (GPTQ | {"bits": 3}, "bits is 3; expected 4 or 8"),
        (GPTQ | {"group_size": 16}, "group_size is 16; expected -1 or a multiple of 32"),
        (GPTQ | {"checkpoint_format": "marlin"}, 'checkpoint_format is "marlin"; expected "gptq"'),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format is true"),
        (GPTQ | {"pack_dtype": "int16"}, 'pack_dtype is "int16"'),
        (GPTQ | {"rotation": "hadamard"}, 'rotation is "hadamard"'),
        (AWQ | {"bits": 8}, "bits is 8; expected 4"),
        (AWQ | {"bits": 4, "version": "gemv"}, 'version is "gemv"; expected "gemm"'),
        (AWQ | {"bits": 4, "backend": "llm-awq"}, 'backend is "llm-awq"'),
        (packing(num_bits=2), "num_bits is 2; expected 4 or 8"),
        (packing(strategy="tensor"), 'strategy is "tensor"'),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(settings, message, tmp_path):
    config = {"model_type": "llama", "quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        LLM(tmp_path)


def test_a_damaged_layer_is_named(gptq):
    intact = (gptq[0] / "model.safetensors").read_bytes()
    for key, change, message in [
        ("qzeros", None, f"{Q}.qzeros is missing"),
        ("g_idx", None, f"{Q}.g_idx is missing"),
        ("g_idx", lambda x: x + 1, "g_idx has 4 at .*; expected 0 to 3"),
        ("g_idx", lambda x: x * 0, "g_idx gives group 1 no input"),
        ("g_idx", lambda x: x.flip(0), "q_proj and .*k_proj put their inputs in different groups"),
        ("qweight", lambda x: x[:24], r"qweight has shape \[24, 256\]; expected \[32, 256\]"),
        ("scales", lambda x: x[:3], r"scales has shape \[3, 256\]; expected \[4, 256\]"),
        ("scales", lambda x: x / 0, "scales has a scale that is not finite"),
        ("bias", lambda _: torch.ones(256), f"{Q}.bias is not zero"),
    ]:

        def edit(tensors, name=f"{Q}.{key}", change=change):
            old = tensors.pop(name, None)
            tensors |= {name: change(old)} if change else {}

        (gptq[0] / "model.safetensors").write_bytes(intact)
        edit_weights(gptq[0], edit)
        with pytest.raises(ValueError, match=message):
            LLM(gptq[0])
