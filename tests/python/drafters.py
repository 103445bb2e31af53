"""Small random drafters, as their trainers save them, and their logits in PyTorch.

The speculators package writes and runs EAGLE-3 and DFlash, and so does DFlash's own package. An MTP
head is a model of one layer from transformers, behind a projection.
"""

import copy
import json
import sys
import types
from unittest import mock

import pytest
import torch
import transformers
from checkpoints import VOCABULARY, edit_weights, save
from families import YARN, model_named
from safetensors.torch import load_file

HIDDEN = 48
LAYER = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 16,  # Published ones have less than their targets, too.
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
}


def speculators():
    # Its models import one type from its trainer, which needs datasets and pandas.
    stand_in = types.SimpleNamespace(BatchType=dict)
    sys.modules.setdefault("speculators.train.data", stand_in)
    return pytest.importorskip("speculators")


def randomized(module):
    torch.manual_seed(1)
    with torch.no_grad():
        for name, tensor in module.named_parameters():
            if tensor.ndim >= 2:
                tensor.normal_(std=1.5 / tensor.shape[-1] ** 0.5)
            else:
                tensor.normal_(mean=float(name.endswith("weight")), std=0.3)
    return module.eval()


class Drafter(torch.nn.Module):
    """Called with a text and the drafts that follow it, it gives a row of logits for each draft."""

    def __init__(self, target):
        super().__init__()
        self.target = target
        target.set_experts_implementation("eager")

    def in_dtype(self, dtype):
        other = copy.deepcopy(self)
        for tensor in other.parameters():
            tensor.data = tensor.data.to(dtype)
        return other

    def tapped(self, tokens, taps):
        """The inputs of those layers, side by side. The final norm counts as a layer."""
        body, last = self.target.base_model, []
        norm = body.norm if hasattr(body, "norm") else body.ln_f
        with norm.register_forward_pre_hook(lambda _, inputs: last.append(inputs[0])):
            states = body(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        return torch.cat([(*states[:-1], *last)[tap] for tap in taps], -1)


class Mtp(Drafter):
    def __init__(self, name, **changes):
        super().__init__(model_named(name, **changes))
        self.is_qwen = name.startswith("qwen")
        if self.is_qwen:
            changes["layer_types"] = ["full_attention"]
        elif name == "glm4-moe-lite":
            changes["mlp_layer_types"] = ["sparse"]
        else:
            changes["first_k_dense_replace"] = 0
        self.layer = model_named(name, **changes | {"num_hidden_layers": 1})
        self.layer.set_experts_implementation("eager")
        self.norms = torch.nn.ModuleList(copy.deepcopy(self.layer.model.norm) for _ in range(2))
        hidden = self.layer.config.hidden_size
        self.projection = torch.nn.Linear(2 * hidden, hidden, bias=False)
        randomized(torch.nn.ModuleList([self.layer, self.norms, self.projection]))

    def tensors(self, scratch):
        self.layer.save_pretrained(scratch)
        own = load_file(scratch / "model.safetensors")
        if self.is_qwen:
            root, layer = "mtp.", "mtp.layers.0."
            names = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
        else:
            root = layer = f"model.layers.{self.target.config.num_hidden_layers}."
            names = ("enorm", "hnorm", "eh_proj", "shared_head.norm", "shared_head.head")
        modules = (*self.norms, self.projection, self.layer.model.norm, self.target.lm_head)
        return {
            f"{root}{name}.weight": module.weight.detach().clone()
            for name, module in zip(names, modules, strict=False)
        } | {
            name.replace("model.layers.0.", layer): tensor.clone()
            for name, tensor in own.items()
            if name.startswith("model.layers.0.")
        }

    def save(self, root):
        folder = save(self.target, root / "target")
        edit_weights(folder, lambda tensors: tensors.update(self.tensors(root / "layer")))
        return folder, {"method": "mtp"}

    def forward(self, tokens, drafts):
        states = self.target.model(torch.tensor([tokens[:-1]])).last_hidden_state
        for done in range(len(drafts)):
            embedded = self.target.model.embed_tokens(torch.tensor([tokens[1:] + drafts[:done]]))
            joined = torch.cat([self.norms[0](embedded), self.norms[1](states)], -1)
            output = self.layer.model(inputs_embeds=self.projection(joined)).last_hidden_state
            states = torch.cat([states, output[:, -1:]], 1)
        return self.target.lm_head(states[0, -len(drafts) :])


class FromSpeculators(Drafter):
    def __init__(self, target, taps, method, layer, known, **settings):
        super().__init__(target)
        package, self.taps = speculators(), taps
        layer = transformers.AutoConfig.for_model(**copy.deepcopy(LAYER | layer))
        layer._attn_implementation = "sdpa"
        network = package.SpeculatorModel.registry[method]
        proposal = {"proposal_type": "greedy", "speculative_tokens": 4}
        config = network.config_class(
            transformer_layer_config=layer,
            draft_vocab_size=known,
            speculators_config={
                "algorithm": method,
                "proposal_methods": [proposal],
                "default_proposal_method": "greedy",
                "verifier": {"name_or_path": None, "architectures": []},
            },
            **settings,
        )
        self.network = randomized(network(config))
        self.known = torch.arange(VOCABULARY)
        if known < VOCABULARY:  # The first few tokens, and some of the rest.
            rest = 10 + torch.randperm(VOCABULARY - 10)[: known - 10]
            self.known = torch.cat([torch.arange(10), rest.sort().values])
            self.network.d2t.copy_(self.known - torch.arange(known))
            self.network.t2d[self.known] = True

    def borrow(self, embedding, head):
        if embedding:
            self.network.embed_tokens.weight.data.copy_(self.target.get_input_embeddings().weight)
        if head:
            self.network.lm_head.weight.data.copy_(self.target.lm_head.weight)

    def save(self, root):
        self.network.save_pretrained(root / "drafter")
        return save(self.target, root / "target"), {"model": root / "drafter"}

    def learn(self, tokens):
        """Trains it to give the target's likeliest token, all through this text."""
        network, ids = self.network, torch.tensor([tokens])
        network.verifier_norm, network.verifier_lm_head = (
            self.target.model.norm,
            self.target.lm_head,
        )
        self.target.requires_grad_(False)
        batch = self.for_training(
            {
                "input_ids": ids[0],
                "hidden_states": self.tapped(tokens, self.taps)[0],
                "verifier_last_hidden_states": self.tapped(tokens, [-1])[0],
                "loss_mask": torch.ones(len(tokens), dtype=torch.bool),
                "position_ids": torch.arange(len(tokens)),
                "lengths": torch.tensor([len(tokens)]),
            }
        )
        batch = {key: value[None] for key, value in batch.items() if key != "lengths"}
        batch["document_ids"] = torch.zeros_like(batch["input_ids"])
        batch["loss_config"] = speculators().losses.resolve_loss_config("ce", "eager")
        optimizer = torch.optim.Adam(network.parameters(), lr=0.02)
        for _ in range(40):
            optimizer.zero_grad()
            network(**batch, ttt_steps=4, max_anchors=len(tokens))[1].backward()
            optimizer.step()

    def for_training(self, batch):
        return batch

    def spread(self, logits):
        return logits.new_full((len(logits), VOCABULARY), -torch.inf).index_copy(
            1, self.known, logits
        )


class Eagle3(FromSpeculators):
    """With `flat`, it is saved as SpecForge does, with those settings and no embedding."""

    def __init__(self, target, taps, layer=None, known=120, flat=None, **settings):
        layer = {"model_type": "llama"} | (layer or {})
        settings["eagle_aux_hidden_state_layer_ids"] = taps
        super().__init__(target, taps, "eagle3", layer, known, **settings)
        self.flat = flat
        self.borrow(embedding=flat is not None, head=False)

    def for_training(self, batch):
        return speculators().models.eagle3.shift_batch(batch)

    def save(self, root):
        target, config = super().save(root)
        if self.flat is not None:
            path = root / "drafter" / "config.json"
            settings = json.loads(path.read_text())["transformer_layer_config"]
            settings |= {"architectures": ["LlamaForCausalLMEagle3"], **self.flat}
            path.write_text(json.dumps(settings | {"draft_vocab_size": len(self.known)}))

            def rename(tensors):
                del tensors["embed_tokens.weight"]
                for name in list(tensors):
                    tensors[name.replace("layers.0.", "midlayer.")] = tensors.pop(name)

            edit_weights(path.parent, rename)
        return target, config

    def forward(self, tokens, drafts):
        """As in training, where every position starts a chain that is fed the text's tokens."""
        ids, rows = torch.tensor([tokens[1:] + drafts]), []
        states = self.tapped(tokens[:-1], self.taps)
        states = torch.nn.functional.pad(states, (0, 0, 0, len(drafts)))
        with self.network.lm_head.register_forward_hook(lambda *call: rows.append(call[-1])):
            self.network(states, ids, torch.zeros_like(ids), ttt_steps=len(drafts))
        return self.spread(torch.cat(rows)[:, len(tokens) - 2])


class Dflash(FromSpeculators):
    def __init__(self, target, taps, layer=None, known=VOCABULARY, **settings):
        layer = {"model_type": "llama", "num_hidden_layers": 2} | (layer or {})
        method = "dflash2" if "selector_rank" in settings else "dflash"
        settings |= {"aux_hidden_state_layer_ids": taps, "mask_token_id": 290, "block_size": 5}
        super().__init__(target, taps, method, layer, known, **settings)
        self.borrow(embedding=True, head=known == VOCABULARY)

    def forward(self, tokens, drafts):
        """As in training, with one block, which starts at the last token."""
        size = self.network.block_size
        assert len(drafts) == size - 1
        ids = torch.tensor([tokens + [0] * size])
        states = torch.nn.functional.pad(self.tapped(tokens[:-1], self.taps), (0, 0, 0, size + 1))
        anchor = torch.arange(ids.shape[1])[None] == len(tokens) - 1
        states, logits, *_ = self.network._backbone_forward(
            states, ids, anchor, states[..., :HIDDEN], torch.zeros_like(ids), max_anchors=1
        )
        if not hasattr(self.network, "candidate_selector"):
            return self.spread(logits[0, 1:])
        rows, before = [], torch.tensor(tokens[-1])
        for state, row in zip(states[0, 1:], logits[0, 1:], strict=True):
            candidates, scores = self.network.candidate_selector.select(row, state, before)
            rows.append(torch.full_like(row, -torch.inf).scatter(0, candidates, scores))
            before = rows[-1].argmax()
        return torch.stack(rows)


class ZLabDflash(Drafter):
    def __init__(self, target, own=None, **settings):
        super().__init__(target)
        package = pytest.importorskip("dflash.model")
        config = transformers.Qwen3Config(
            **copy.deepcopy(LAYER) | {"num_hidden_layers": 2, "block_size": 6} | settings,
            num_target_layers=target.config.num_hidden_layers,
            dflash_config={"mask_token_id": 290} | (own or {}),
        )
        is_second = "selector_rank" in config.dflash_config
        self.network = randomized(
            (package.DFlash2DraftModel if is_second else package.DFlashDraftModel)(config)
        )

    save = FromSpeculators.save

    def forward(self, tokens, drafts):
        network = self.network
        block = torch.tensor([[tokens[-1]] + [network.mask_token_id] * len(drafts)])
        scale = network.config.dflash_config.get("input_embedding_scale", 1)
        states = network(
            torch.arange(len(tokens) + len(drafts))[None],
            noise_embedding=self.target.get_input_embeddings().weight[block] * scale,
            target_hidden=self.tapped(tokens[:-1], [1 + i for i in network.target_layer_ids]),
        )
        logits = network.compute_logits(states[:, 1:], self.target.lm_head)
        if not hasattr(network, "candidate_selector"):
            return logits[0]
        # It gives probabilities only when it draws, so its draws are made greedy.
        with mock.patch("dflash.model._sample_probs", lambda each: each.argmax(-1)):
            _, candidates, chances = network.candidate_selector.select(
                states[:, 1:], logits, block[:, 0], temperature=1.0
            )
        return torch.zeros(logits.shape).scatter(2, candidates, chances)[0].log()


def deep(layers):
    return model_named("llama3", num_hidden_layers=layers)


def with_favourites(model):
    """In most states, token 3 or token 4 is then among a selector's few candidates."""
    rows = model.lm_head.weight.data
    rows[3], rows[4] = 4 * rows[3], -4 * rows[3]
    return model


MIXED = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
QWEN_MIXED = MIXED | {"model_type": "qwen3", "use_sliding_window": True, "num_hidden_layers": 2}
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
SECOND = {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 12, "selector_top_k": 32}
# The targets differ, so that the taps of every kind of body are seen.
DRAFTERS = {
    "mtp-qwen3.5": lambda: Mtp("qwen3.5", tie_word_embeddings=True),
    "mtp-qwen3.5-moe": lambda: Mtp("qwen3.5-moe"),
    "mtp-qwen3-next": lambda: Mtp("qwen3-next", mlp_only_layers=[]),
    "mtp-deepseek-v3": lambda: Mtp("deepseek-v3"),
    "mtp-glm4-moe": lambda: Mtp("glm4-moe"),
    "mtp-glm4-moe-lite": lambda: Mtp("glm4-moe-lite", kv_lora_rank=32, qk_rope_head_dim=16),
    "eagle3": lambda: Eagle3(model_named("qwen3.5"), [0, 2, 3], norm_before_residual=True),
    "eagle3-flat": lambda: Eagle3(deep(8), [2, 4, 5], flat={}),
    "eagle3-flat-outputs": lambda: Eagle3(
        deep(4), [2, 3, 4], known=VOCABULARY, flat={"eagle_config": {LAYER_IDS: [1, 2, 3]}}
    ),
    "eagle3-flat-inputs": lambda: Eagle3(
        deep(3), [2, 3], flat={"eagle_config": {LAYER_IDS: [2, 3]}}
    ),
    "eagle3-norm-before-fc": lambda: Eagle3(
        model_named("gpt2"), [1, 2], {"attention_bias": True, "mlp_bias": True}, norm_before_fc=True
    ),
    "eagle3.1-two-layers": lambda: Eagle3(
        model_named("gemma4-e"),
        [1, 4, 6],
        QWEN_MIXED | {"layer_types": ["full_attention"] * 2},
        fc_norm=True,
        norm_output=True,
    ),
    "dflash": lambda: Dflash(
        model_named("olmo2"),
        [1, 2],
        {"rope_parameters": LAYER["rope_parameters"] | {"partial_rotary_factor": 0.25}},
    ),
    # Training measures a window from the block's start, and inference from each token.
    "dflash-fewer-tokens": lambda: Dflash(
        model_named("codegen"), [0, 1, 2], QWEN_MIXED | {"sliding_window": 100}, known=120
    ),
    "dflash-z-lab": lambda: ZLabDflash(deep(7), num_hidden_layers=3, rope_parameters=YARN),
    "dflash-z-lab-windows": lambda: ZLabDflash(
        model_named("qwen3.5"), {"target_layer_ids": [0, 2]}, **MIXED, use_sliding_window=True
    ),
    "dflash2": lambda: Dflash(
        with_favourites(deep(2)),
        [1, 2],
        QWEN_MIXED | {"sliding_window": 100},
        **SECOND | {"conv_kernel_size": 3},
    ),
    "dflash2-z-lab": lambda: ZLabDflash(
        with_favourites(model_named("qwen3.5")),
        SECOND | {"target_layer_ids": [0, 2], "output_multiplier": 0.5},
        **MIXED,
        use_sliding_window=True,
        is_causal=False,
    ),
    "dflash-z-lab-unusual": lambda: ZLabDflash(
        model_named("gemma3"),
        {
            "target_layer_ids": [0, 1],
            "input_embedding_scale": 3.0,
            "output_multiplier": 0.7,
            "final_logit_softcapping": 4.0,
        },
        **MIXED | {"sliding_window": 4},
        use_sliding_window=True,
        is_causal=False,
        attention_bias=True,
    ),
}
