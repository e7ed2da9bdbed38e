"""The parts that data flow finds, against the names of the modules' parameters."""

import re
from collections import Counter

import pytest
import torch
import transformers
from oracles import Net
from torch import nn

import vgganalyze
from vgganalyze.render.figures.diagrams.transformer_structure import TransformerStructure

SIZES = {
    "vocab_size": 100, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0,
}  # fmt: skip
CONFIGS = {
    "llama": {},
    "gpt_neox": {},  # attention and the MLP are parallel, in two orders of summation
    "cohere": {},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},  # it has attention sinks
    "qwen2_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 4},
}
PATTERNS = {  # the first match applies
    "other": r"layers\.\d+\.\w*norm",
    "attention": r"self_attn|\.attention\.",
    "state space": r"mamba",
    "shared experts": r"shared_expert",
    "experts": r"experts|router|\.gate\.",
    "mlp": r"mlp|feed_forward",
    "embedding": r"embed_(in|tokens)",
    "head": r"",
}


def sum_params(layers_and_parts):
    sums = Counter()
    for layer, part in layers_and_parts:
        sums[part] += layer.params
    return +sums


@pytest.mark.parametrize("model_type", CONFIGS)
def test_parts_have_the_parameters_of_their_modules(model_type):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | CONFIGS[model_type])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    expected = Counter()
    for name, weight in model.named_parameters():
        expected[next(k for k, v in PATTERNS.items() if re.search(v, name))] += weight.numel()
    analysis = vgganalyze.analyze(model, tokens=8)
    assert sum_params(analysis.parts.items()) == expected
    if model_type != "jamba":  # it has no transformer figure
        bars = TransformerStructure(analysis).parts
        pairs = [(x, name.lower().replace("mlps", "mlp")) for name in bars for x in bars[name]]
        assert sum_params(pairs) == expected


def test_parts_need_no_module_names():
    def forward(x, qkv, out, up, down):
        x = x + out(nn.functional.scaled_dot_product_attention(*qkv(x).chunk(3, -1)))
        return x + down(up(x).relu())

    sizes = ((8, 24), (8, 8), (8, 40), (40, 8))
    module = Net(forward, *(nn.Linear(*pair, bias=False) for pair in sizes))
    parts = vgganalyze.analyze(module, inputs=(1, 5, 8)).parts
    assert sum_params(parts.items()) == {"attention": 8 * 32, "mlp": 2 * 8 * 40}


def test_residual_cnn_with_attention_has_no_parts():
    def forward(x, conv, attention):
        tokens = (x + conv(x)).flatten(2).mT
        return tokens + attention(tokens, tokens, tokens)[0]

    module = Net(forward, nn.Conv2d(4, 4, 3, padding=1), nn.MultiheadAttention(4, 1))
    assert vgganalyze.analyze(module, inputs=(1, 4, 6, 6)).parts == {}
