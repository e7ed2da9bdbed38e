"""Configs, default inputs, limits and findings of transformers models."""

import json
import shutil
from collections import UserDict
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
import transformers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from oracles import Net, count_macs, count_params
from torch import nn
from transformer_runs import save_model_config

import vgganalyze
from vgganalyze import InputError
from vgganalyze.render.diagram_model.wiring import Wiring

LLAMA = Path(__file__).parent / "data" / "llms" / "llama-3.1-8b"
TEXT = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 99}
ENCODER_DECODER = {
    "d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 2,
    "decoder_attention_heads": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32,
}  # fmt: skip
PERCEIVER = {
    "image_size": 8, "d_model": 512, "d_latents": 32, "num_latents": 4,
    "num_self_attends_per_block": 1,
}  # fmt: skip
BACKBONE = {"model_type": "resnet", "depths": [1] * 4, "hidden_sizes": [8] * 4}


def save_config(directory, class_name, **values):
    model_class = getattr(transformers, class_name)
    config = model_class.config_class(architectures=[class_name], **values)
    config.save_pretrained(directory)
    return model_class, config


def write_config(directory, **overrides):
    data = json.loads((LLAMA / "config.json").read_text()) | {"num_hidden_layers": 1} | overrides
    (directory / "config.json").write_text(json.dumps(data))
    return directory


@pytest.fixture
def small_machine(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**28))


@pytest.mark.parametrize(
    ("class_name", "values", "shapes"),
    [
        ("GPT2LMHeadModel", {"n_embd": 32, "n_layer": 1, "n_head": 2}, {"input_ids": (1, 512)}),
        ("BertForMaskedLM", TEXT | {"max_position_embeddings": 40}, {"input_ids": (1, 40)}),
        ("RobertaModel", TEXT | {"max_position_embeddings": 42}, {"input_ids": (1, 40)}),
        ("ViTForImageClassification", TEXT | {"image_size": 32}, {"pixel_values": (1, 3, 32, 32)}),
        (
            "BartForSequenceClassification",
            ENCODER_DECODER | {"max_position_embeddings": 20},
            {"input_ids": (1, 20), "decoder_input_ids": (1, 20)},
        ),
        (
            "WhisperForConditionalGeneration",
            ENCODER_DECODER | {"max_source_positions": 10, "max_target_positions": 6},
            {"input_features": (1, 80, 20), "decoder_input_ids": (1, 6)},
        ),
        (
            "DetrForObjectDetection",
            ENCODER_DECODER | {"backbone_config": BACKBONE},
            {"pixel_values": (1, 3, 800, 800)},
        ),
        ("PerceiverForImageClassificationLearned", PERCEIVER, {"pixel_values": (1, 3, 8, 8)}),
    ],
)
def test_default_inputs_give_the_counts_of_a_real_run(class_name, values, shapes, tmp_path):
    model_class, config = save_config(tmp_path, class_name, **values)
    model, result = model_class(config), vgganalyze.analyze(tmp_path)
    assert {value.name: value.shape for value in result.graph.inputs} == shapes
    inputs = {
        name: torch.full(shape, 2) if name.endswith("ids") else torch.rand(shape)
        for name, shape in shapes.items()
    }
    macs = count_macs(Net(lambda _, inner: inner(**inputs), model), None)
    assert (result.totals.params, result.totals.macs) == (count_params(model), macs)
    assert not result.graph.warning
    assert vgganalyze.analyze(model).totals == result.totals
    assert not vgganalyze.memory(tmp_path, train=True, batch=2).timeline.step.is_real


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_live_module_takes_an_attention_mask(device):
    config = transformers.BertConfig(**TEXT)
    inputs = dict.fromkeys(["input_ids", "attention_mask"], torch.ones(2, 9, dtype=torch.int64))
    macs = count_macs(Net(lambda _, inner: inner(**inputs), transformers.BertModel(config)), None)
    with torch.device(device):
        model = transformers.BertModel(config)
    for given_inputs in (
        {name: tensor.to(device) for name, tensor in inputs.items()},
        transformers.BatchEncoding(inputs),
        ["input_ids=2x9", "attention_mask=2x9"],
        {"input_ids": (2, 9), "attention_mask": "2x9"},
    ):
        result = vgganalyze.analyze(model, inputs=given_inputs)
        assert result.totals.macs == macs and not result.graph.warning


def test_keyword_input_of_any_module(cli, tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Linear):\n"
        "    def __init__(self): super().__init__(4, 3)\n"
        "    def forward(self, x, *, extra): return super().forward(x), super().forward(extra)\n"
    )
    options = ["--input", "2x4", "--input", "extra=5x4", "--format", "json"]
    assert cli("summary", f"{tmp_path}/net.py:Net", *options).json["totals"]["macs"] == 7 * 4 * 3


def test_length_beyond_a_position_table_is_refused(tmp_path):
    save_config(tmp_path, "GPT2LMHeadModel", n_embd=32, n_layer=1, n_head=2, n_positions=100)
    assert vgganalyze.memory(tmp_path, tokens=90, new_tokens=11, fit="1GiB").max_tokens == 90
    assert [sample.size for sample in vgganalyze.scales(tmp_path).samples] == [
        (25,),
        (50,),
        (75,),
        (100,),
    ]
    for options in ({"tokens": 101}, {"tokens": 90, "new_tokens": 12}, {"inputs": "1x101"}):
        with pytest.raises(InputError, match=r"transformer\.wpe .* holds 100 tokens"):
            vgganalyze.memory(tmp_path, **options)


def test_length_beyond_a_rotary_context_gets_a_note(tmp_path):
    result = vgganalyze.analyze(write_config(tmp_path), tokens="256k")
    assert result.totals.kv_cache_bytes == 2**18 * 2 * 8 * 128 * 2
    assert "exceeds the model's context length of 131,072" in result.graph.notes[0]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("dense", {}), ("dense", {"new_tokens": 9}), ("windowed", {"new_tokens": 9}),
        ("dense", {"args": {"attn_implementation": "eager"}}), ("dense", {"train": True}),
        ("encoder-decoder", {"new_tokens": 5}),
    ],
)  # fmt: skip
def test_max_tokens_and_max_batch_are_the_last_that_fit(kind, options, tmp_path):
    save_model_config(kind, tmp_path)
    options = options | {"device": "cpu", "batch": 2, "tokens": 20}
    result = vgganalyze.memory(tmp_path, fit="30MiB", **options)
    for key, limit in (("tokens", result.max_tokens), ("batch", result.max_batch)):
        last, following = (
            vgganalyze.memory(tmp_path, **options | {key: limit + n}) for n in (0, 1)
        )
        assert last.peak_bytes <= 30 * 2**20 < following.peak_bytes


def test_crossovers_are_the_first_lengths_beyond_them(tmp_path):
    save_model_config("windowed", tmp_path)
    findings = {finding.topic: finding.text for finding in vgganalyze.analyze(tmp_path).findings}

    def read_length(topic):
        return int(findings[topic].rpartition(" at ")[2].split()[0].replace(",", ""))

    def compute_attention_excess(tokens):
        layers = vgganalyze.analyze(tmp_path, tokens=tokens).layers
        return sum(x.macs * (("self_attn" in x.name) - (".mlp" in x.name)) for x in layers)

    def compute_cache_excess(tokens):
        totals = vgganalyze.analyze(tmp_path, tokens=tokens).totals
        return totals.kv_cache_bytes - totals.weight_bytes

    length = read_length("attention_crossover")
    assert compute_attention_excess(length - 1) <= 0 < compute_attention_excess(length)
    length = read_length("cache_crossover")
    assert compute_cache_excess(length - 1) <= 0 < compute_cache_excess(length)


def test_shares_of_the_parts():
    text = str(vgganalyze.analyze(LLAMA, tokens=8).findings[0].text)
    mlp, attention = 32 * 3 * 4096 * 14336, 32 * 2 * 4096 * (4096 + 1024)
    assert f"{mlp / 8030261248:.1%} are in the MLPs" in text
    assert f"{attention / 8030261248:.1%} in attention" in text


def test_position_table_is_a_row_of_its_own(tmp_path):
    save_config(tmp_path, "GPT2LMHeadModel", n_embd=32, n_layer=1, n_head=2)
    result = vgganalyze.analyze(tmp_path)
    assert result.layer("transformer.wte").params == 50257 * 32
    assert result.layer("transformer.wpe").params == 1024 * 32


def test_model_that_needs_values_is_not_run_beyond_the_memory(small_machine):
    def build_model():
        return Net(lambda x, layer: layer(x) if x.sum() > 0 else x, nn.Linear(2**14, 2**14))

    with pytest.raises(InputError, match=r"needs 1\.00 GiB or more, and this machine can spare"):
        vgganalyze.analyze(build_model, inputs=(1, 2**14))
    with pytest.raises(InputError, match="this machine can spare"):
        vgganalyze.analyze(lambda: (layer := nn.Linear(2**14, 2**14)).weight.sum().item() and layer)
    module = Net(lambda x, layer: layer(x) if x.sum() > 0 else x, nn.Upsample(scale_factor=64))
    with pytest.raises(InputError, match="this machine can spare"):
        vgganalyze.analyze(module, size=128)


def test_loop_over_experts_needs_no_weights(small_machine):
    def route_tokens(x, router, *experts):
        choices, output = router(x).topk(2).indices, torch.zeros_like(x)
        for index, expert in enumerate(experts):
            rows = (choices == index).any(1).nonzero()[:, 0]
            output.index_add_(0, rows, expert(x[rows]))
        return output

    def build_model():
        return Net(route_tokens, nn.Linear(4096, 8), *(nn.Linear(4096, 4096) for _ in range(8)))

    result = vgganalyze.analyze(build_model, inputs=(10, 4096))
    assert result.totals.macs == 10 * 4096 * (8 + 2 * 4096) and not result.graph.warning


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_as_editors_save_it(encoding, tmp_path):
    expected = vgganalyze.analyze(write_config(tmp_path)).totals
    text = json.dumps(json.loads((tmp_path / "config.json").read_text()), indent=2)
    (path := tmp_path / "My Config.JSON").write_text(text, encoding, newline="\r\n")
    assert vgganalyze.analyze(path).totals == expected


def test_config_cannot_name_code_to_run(tmp_path):
    (tmp_path / "modeling.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "modeling.Config", "AutoModelForCausalLM": "modeling.Model"}
    write_config(tmp_path, auto_map=auto_map, attn_implementation="someone/kernel")
    assert vgganalyze.analyze(tmp_path).totals.macs
    with pytest.raises(InputError, match="own code, which is never run"):
        vgganalyze.analyze(write_config(tmp_path, auto_map=auto_map, model_type="custom"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("overrides", "arguments", "message"),
    [
        ({"model_type": "lama"}, [], "Did you mean llama?"),
        ({"model_type": None}, [], "no string `model_type`"),
        ({"architectures": ["MyLlama"]}, [], "--arg architectures=LlamaForCausalLM"),
        ({"hidden_size": "big"}, [], "hidden_size"),
        ({"num_hidden_layers": 10**9}, [], "the maximum is 2,000"),
        ({}, ["--arg", "hiden_size=64"], "Did you mean hidden_size?"),
        ({}, ["--dtype", "int4"], "Use --weight-dtype int4"),
        ({}, ["--size", "224"], "needs an image input"),
        ({}, ["--classes", "5"], "--classes 5 does not apply to LlamaForCausalLM"),
        ({}, ["--decoder-tokens", "7"], "--decoder-tokens 7 does not apply"),
        ({}, ["--input", "1x9", "--tokens", "7"], "--tokens 7 does not apply"),
        ({}, ["--tokens", "0"], "--tokens must be from 1"),
        ({}, ["--new-tokens", "4", "--train"], "omit --train"),
        ({"architectures": ["LlamaModel"]}, ["--new-tokens", "4"], "that generates text"),
        ({}, ["--weight-dtype", "int4", "--train"], "Add --lora"),
    ],
)
def test_bad_input_names_its_cause(overrides, arguments, message, cli, tmp_path):
    run = cli("memory", write_config(tmp_path, **overrides), *arguments)
    assert run.status == 2 and message in " ".join(run.err.split())


def test_classes_sets_the_width_of_a_classification_head(tmp_path):
    path = write_config(tmp_path, architectures=["LlamaForSequenceClassification"])
    narrow, wide = (vgganalyze.analyze(path, tokens=4, classes=n).totals.params for n in (5, 7))
    assert wide - narrow == 2 * 4096


JSON_VALUES = st.sampled_from([None, True, -1, 0, 3, 2.5, 10**12, "", "x", [], [1], {}, {"a": 1}])


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(sorted(json.loads((LLAMA / "config.json").read_text()))), JSON_VALUES)
def test_damaged_config_gives_counts_or_an_input_error(tmp_path, key, value):
    try:
        result = vgganalyze.analyze(write_config(tmp_path, **{key: value}), tokens=4)
    except InputError as error:
        assert tmp_path.name in str(error)
    else:
        assert result.to_dict()["totals"]["params"] >= 0 and str(result)


def test_every_command_takes_a_config(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model_config("experts", tmp_path / "moe")
    for command in (
        "summary", "memory --train", "memory --new-tokens 3 --out step.svg", "scales", "report",
        "latency --device h100 --new-tokens 3", "explain lm_head", "compare D", "diagram -o d.svg",
        "check --max-weight-bytes 1GiB", "verify --train",
    ):  # fmt: skip
        name, *arguments = command.split()
        run = cli(name, "moe", *arguments, *["--tokens", "16"] * (name != "compare"))
        assert run.status == 0, (command, run.out, run.err)
    assert "KV cache" in Path("step.svg").read_text()


def test_budget_file_sets_tokens_and_weight_dtype(tmp_path):
    shutil.copytree(LLAMA, tmp_path / "llama")
    (path := tmp_path / "pyproject.toml").write_text(
        '[tool.vgganalyze]\nmodel = "llama"\ntokens = 8\nweight-dtype = "int4"\n'
        'max-weight-bytes = "6GiB"\n'
    )
    assert vgganalyze.check(config=path).passed
    assert "Weights" in vgganalyze.check(LLAMA, tokens=8, max_weight_bytes="6GiB").failures[0]


@pytest.mark.network
@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("openai-community/gpt2@main", 124_439_808),
        ("google-bert/bert-base-uncased", 109_514_298),
        ("google-t5/t5-small", 60_506_624),
        ("google/vit-base-patch16-224", 86_567_656),
        ("facebook/detr-resnet-50", 41_524_768),
        ("openai/whisper-tiny", 37_760_640),
    ],
)
def test_hub_models(name, params):
    result = vgganalyze.analyze(f"hf:{name}")
    assert result.totals.params == params and not (result.uncounted or result.graph.warning)


def test_router_and_shared_bias_among_the_experts_are_active(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "kv_channels": 8, "num_key_value_heads": 2}
    model_class, config = save_config(
        tmp_path, "JetMoeForCausalLM", **sizes, vocab_size=99, num_hidden_layers=1
    )
    model = model_class(config)
    routed_count = sum(x.numel() for x in model.parameters() if x.dim() == 3)
    expected = count_params(model) - routed_count * 6 // 8
    assert vgganalyze.analyze(tmp_path, tokens=5).totals.active_params == expected


def test_experts_that_never_run_are_inactive(tmp_path):
    values = {"vocab_size": 99, "num_experts": 8, "encoder_sparse_step": 1}
    model_class, config = save_config(tmp_path, "NllbMoeModel", **ENCODER_DECODER, **values)
    model = model_class(config)
    expected = count_params(model) - count_params(model.encoder.layers[0].ffn.experts) * 6 // 8
    assert vgganalyze.analyze(tmp_path, tokens=5, decoder_tokens=5).totals.active_params == expected


@pytest.mark.parametrize("kind", ["experts", "latent"])
def test_no_layer_reads_a_later_one(kind, tmp_path):
    save_model_config(kind, tmp_path)
    wiring = Wiring(vgganalyze.analyze(tmp_path, tokens=8))
    edges = [(source, layer) for layer, sources in wiring.sources.items() for source in sources]
    assert all(wiring.order[source] < wiring.order[layer] for source, layer in edges)
    for layer in (layer for layer in wiring.sources if layer.name.endswith("kv_b_proj")):
        assert len(wiring.sources[layer]) == 1  # the latent, without the rotary key


def test_a_norms_float32_intermediates_are_not_the_previous_layers_output(tmp_path):
    result = vgganalyze.analyze(write_config(tmp_path), tokens=8)
    names = ("model.embed_tokens", "model.layers.0.add", "model.layers.0.input_layernorm")
    assert [result.layer(name).activation_bytes for name in names] == [8 * 4096 * 2] * 3


def test_lora_adapts_a_router_that_is_a_linear_layer(tmp_path):
    save_config(tmp_path, "PhimoeForCausalLM", **TEXT, num_key_value_heads=2, intermediate_size=8)
    result = vgganalyze.memory(tmp_path, tokens=8, train=True, lora=2)
    router, attention, experts = 2 * (32 + 16), 4 * 2 * 64, 16 * (4 * (32 + 16) + 2 * (8 + 32))
    assert result.to_dict()["gradient_bytes"] == 4 * (router + attention + experts)
    assert result.timeline.step.is_recorded


def test_containers_of_other_modules_stay_arguments():
    class KeywordNet(nn.Linear):
        def forward(self, batch, mode=""):
            return super().forward(batch[0])

    module, x = KeywordNet(4, 3), torch.rand(2, 4)
    for inputs in (UserDict({0: x}), {"batch": [x], "mode": "fast"}):
        assert vgganalyze.analyze(module, inputs=inputs).totals.macs == 2 * 4 * 3
