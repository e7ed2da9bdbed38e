"""Counts from a config alone, against published values and real runs of small models."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from transformer_runs import (
    MODELS,
    add_lora,
    count_cache_bytes,
    create_inputs,
    measure_generation,
    measure_run,
    measure_training_step,
    save_model_config,
)

import vgganalyze

LLM_DIRECTORY = Path(__file__).parent / "data" / "llms"
EXPECTED = json.loads((LLM_DIRECTORY / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_reference_models(name):
    result = vgganalyze.analyze(LLM_DIRECTORY / name, tokens=100)
    totals = result.to_dict()["totals"]
    assert {key: totals[key] for key in EXPECTED[name]} == EXPECTED[name]
    assert totals["macs_per_token"] * 100 == totals["macs"]
    assert not result.uncounted and not result.graph.warning


@pytest.mark.parametrize("kind", MODELS)
def test_forward_pass(kind, tmp_path):
    model = save_model_config(kind, tmp_path)
    inputs = create_inputs(model, 2, 70)
    with torch.no_grad():
        output, peak_bytes, macs = measure_run(model, inputs, lambda: model(**inputs))
    options = {"batch": 2, "tokens": 70, "decoder_tokens": 70 if len(inputs) > 1 else None}
    totals = vgganalyze.analyze(tmp_path, **options).totals
    assert (totals.macs, totals.kv_cache_bytes) == (macs, count_cache_bytes(output.cache))
    memory = vgganalyze.memory(tmp_path, device="cpu", **options)
    assert memory.peak_bytes == pytest.approx(peak_bytes, rel=0.03)
    assert memory.kv_cache_bytes == totals.kv_cache_bytes


@pytest.mark.parametrize(
    ("kind", "token_count", "new_count"),
    [
        *((kind, 40, 14) for kind in MODELS),
        ("dense", 300, 1), ("dense", 3, 2), ("dense", 3, 3), ("dense", 2, 40),
        ("windowed", 47, 4), ("windowed", 200, 5),
    ],
)  # fmt: skip
def test_generation(kind, token_count, new_count, tmp_path):
    model, ids = save_model_config(kind, tmp_path), torch.randint(3, 1000, (8, token_count))
    peak_bytes, macs, cache_bytes = measure_generation(model, ids, new_count)
    options = {"batch": 8, "tokens": token_count, "new_tokens": new_count, "device": "cpu"}
    data = vgganalyze.memory(tmp_path, **options).to_dict()
    assert (data["macs"], data["kv_cache_bytes"]) == (macs, cache_bytes)
    assert data["peak_bytes"] == pytest.approx(peak_bytes, rel=0.03)


def solve_by_substitution(matrix, rhs, upper, unitriangular):
    """Forward substitution in matrix products, which PyTorch's FLOP formulas cover."""
    assert unitriangular and not upper
    solution = rhs.clone()
    for row in range(1, rhs.shape[-2]):
        solution[..., [row], :] -= matrix[..., row : row + 1, :row] @ solution[..., :row, :]
    return solution


def test_generation_counts_the_triangular_solves_of_a_delta_rule(tmp_path, monkeypatch):
    config = transformers.Qwen3NextConfig(
        **MODELS["dense"][1], head_dim=32, layer_types=["linear_attention", "full_attention"],
        linear_key_head_dim=16, linear_value_head_dim=16, linear_num_key_heads=2,
        linear_num_value_heads=4, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32,
    )  # fmt: skip
    config.save_pretrained(tmp_path)
    model, ids = transformers.Qwen3NextForCausalLM(config).eval(), torch.randint(3, 1000, (2, 70))
    result = vgganalyze.memory(tmp_path, batch=2, tokens=70, new_tokens=4, device="cpu")
    expected_logits = model(ids).logits
    monkeypatch.setattr(torch.linalg, "solve_triangular", solve_by_substitution)
    torch.testing.assert_close(model(ids).logits, expected_logits)
    assert result.to_dict()["macs"] == measure_generation(model, ids, 4)[1]


@pytest.mark.parametrize("kind", MODELS)
def test_lora_against_peft(kind, tmp_path):
    model = save_model_config(kind, tmp_path)
    inputs = create_inputs(model, 4, 64)
    peak_bytes, macs = measure_training_step(add_lora(model, 8), inputs)
    data = vgganalyze.memory(
        tmp_path, batch=4, tokens=64, decoder_tokens=64 if len(inputs) > 1 else None,
        train=True, optimizer="adamw", lora=8, device="cpu",
    ).to_dict()  # fmt: skip
    assert data["peak_bytes"] == pytest.approx(peak_bytes, rel=0.03)
    assert data["macs"] == macs


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("token_count", [1, 50])
def test_experts_are_counted_by_routed_tokens(implementation, token_count, tmp_path):
    model = save_model_config("experts", tmp_path, experts_implementation=implementation)
    inputs = create_inputs(model, 1, token_count)
    with torch.no_grad():
        macs = measure_run(model, inputs, lambda: model(**inputs))[2]
    arguments = {"experts_implementation": implementation}
    result = vgganalyze.analyze(tmp_path, tokens=token_count, args=arguments)
    assert result.totals.macs == macs and not result.graph.warning
    assert result.totals.params - result.totals.active_params == 2 * (8 - 2) * 3 * 128 * 320
