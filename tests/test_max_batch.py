"""The maximum batch size, against steps that are loaded at that batch size."""

import csv
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from oracles import Net
from torch import nn

import vgganalyze
from vgganalyze.api.steps import load_resized_step

TIMM_LINES = (Path(__file__).parent / "data" / "timm_max_batch.csv").read_text().splitlines()
TIMM_ROWS = {row["model"]: row for row in csv.DictReader(x for x in TIMM_LINES if x[0] != "#")}
NEXT_BATCH_SIZE = dict(pairwise([8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512]))


@pytest.fixture
def batch_sizes(monkeypatch):
    """The batch size of each step that the search loads."""
    sizes = []

    def load_and_log_step(loader, options, *arguments):
        sizes.append(options.batch)
        return load_resized_step(loader, options, *arguments)

    monkeypatch.setattr("vgganalyze.api.fit.load_resized_step", load_and_log_step)
    return sizes


def append_to_linear(function):
    return Net(lambda x, linear: function(linear(x)), nn.Linear(64, 64))


@pytest.mark.parametrize("model", ["D", "torchvision:resnet18", "timm:test_vit"])
@pytest.mark.parametrize("train", [False, True])
def test_fit_returns_the_max_batch_size(model, train):
    batch = vgganalyze.memory(model, train=train, fit="4GiB", reserve="1GiB").max_batch
    at_max, above_max = (
        vgganalyze.memory(model, train=train, batch=n).peak_bytes for n in (batch, batch + 1)
    )
    assert at_max <= 3 * 2**30 < above_max


@pytest.mark.parametrize("layer", [nn.LSTM(16, 32), nn.TransformerEncoderLayer(16, 2, 32)])
def test_sequence_first_model_has_its_batch_on_axis_1(layer):
    batch = vgganalyze.memory(layer, inputs="100x1x16", fit="64MiB", reserve=0).max_batch
    at_max, above_max = (vgganalyze.memory(layer, inputs=(100, n, 16)) for n in (batch, batch + 1))
    assert at_max.peak_bytes <= 2**26 < above_max.peak_bytes
    with pytest.raises(vgganalyze.InputError, match="first axis"):
        vgganalyze.analyze(layer, inputs="100x1x16", batch=8)


def test_attention_mask_has_no_batch_axis():
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), torch.rand(2, 10, 16)
    batches = [
        vgganalyze.memory(layer, inputs=inputs, fit="64MiB").max_batch
        for inputs in (["2x10x16", "10x10"], (x, torch.zeros(10, 10)))
    ]
    assert batches[0] == batches[1] > 100


def test_reserve_affects_only_max_batch(cli):
    with_reserve, without_reserve = (
        cli("memory", "D", "--train", "--fit", "8g", *extra_arguments, "-f", "json").json
        for extra_arguments in ([], ["--reserve", "0"])
    )
    assert with_reserve["peak_bytes"] == without_reserve["peak_bytes"]
    assert 0 < with_reserve["max_batch"] < without_reserve["max_batch"]
    assert with_reserve["device_bytes"] == without_reserve["device_bytes"]
    assert "1.50 GiB held in reserve" in cli("memory", "D", "--fit", "8g", "--reserve", "1.5g").out


@pytest.mark.parametrize("options", [{"device": "t4"}, {"fit": "6GiB"}, {"fit": "1GiB"}])
@pytest.mark.parametrize("train", [False, True])
def test_max_batch_fits_and_the_next_does_not(options, train):
    model, options = "conv3-64 x2 maxpool conv3-128 bn gap FC-10", options | {"train": train}
    data = vgganalyze.memory(model, **options).to_dict()
    at_max, above_max = (
        vgganalyze.memory(model, batch=data["max_batch"] + n, **options) for n in (0, 1)
    )
    assert at_max.device_bytes <= data["fit_bytes"] < above_max.device_bytes
    assert (at_max.fits, above_max.fits) == (True, False)
    assert at_max.max_batch == above_max.max_batch == data["max_batch"]
    assert at_max.peak_bytes <= data["fit_bytes"] - data["reserve_bytes"] < above_max.peak_bytes


def test_fits_agrees_with_max_batch_where_fragmentation_is_not_monotonic():
    options = {"train": True, "fit": "2GiB"}
    limit = vgganalyze.memory("alexnet", **options).max_batch
    results = {
        n: vgganalyze.memory("alexnet", batch=n, **options) for n in range(limit - 12, limit + 12)
    }
    assert any(a.device_bytes > b.device_bytes for a, b in pairwise(results.values()))
    assert all(result.fits == (n <= result.max_batch) for n, result in results.items())


def test_model_that_fails_at_batch_size_1_has_a_max_batch():
    module = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64))
    options = {"inputs": "1x64", "train": True, "device": "cpu"}
    result = vgganalyze.memory(module, fit="1MiB", **options)
    at_max, above_max = (
        vgganalyze.memory(module, batch=result.max_batch + n, **options) for n in (0, 1)
    )
    assert at_max.peak_bytes <= 2**20 < above_max.peak_bytes
    assert "The batch size is 2, because the model fails at 1." in result.to_dict()["notes"]
    too_small = vgganalyze.memory(module, fit="4KiB", **options)
    assert too_small.max_batch == 0 and "Batch 2 needs" in too_small.render()
    with pytest.raises(vgganalyze.InputError, match="more than 1 value"):
        vgganalyze.memory(module, batch=1, fit="1MiB", **options)


def test_max_batch_is_1_if_only_that_fits():
    peak_bytes = vgganalyze.memory("D", device="cpu").peak_bytes
    assert vgganalyze.memory("D", device="cpu", fit=peak_bytes).max_batch == 1
    assert vgganalyze.memory("D", device="cpu", fit=peak_bytes - 1).max_batch == 0


@pytest.mark.parametrize(
    ("function", "max_load_count"),
    [
        (torch.relu, 2),
        (lambda x: x @ x.T, 5),
        (lambda x: x.repeat(1, 4 if len(x) == 1 else 3), 4),
        (lambda x: torch.cat([part.repeat(1, 9).sum(1) for part in x.split(32)]), 16),
        (lambda x: torch.stack([row.exp() for row in x]), 12),
    ],
    ids=["affine", "quadratic", "batch_1_differs", "chunks", "loop"],
)
def test_search_is_exact_and_loads_few_batch_sizes(function, max_load_count, batch_sizes):
    module = append_to_linear(function)
    options = {"inputs": "1x64", "device": "cpu"}
    batch = vgganalyze.memory(module, fit="200KiB", **options).max_batch
    assert 2 <= len(batch_sizes) <= max_load_count
    at_max, above_max = (vgganalyze.memory(module, batch=batch + n, **options) for n in (0, 1))
    assert at_max.peak_bytes <= 200 * 2**10 < above_max.peak_bytes


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize(
    ("function", "tolerance"),
    [(torch.relu, 0), (lambda x: x @ x.T, 0), (lambda x: torch.stack([r.exp() for r in x]), 0.05)],
    ids=["affine", "quadratic", "loop"],
)
def test_model_that_needs_values_runs_only_at_small_batches(
    function, tolerance, train, batch_sizes
):
    module = append_to_linear(lambda x: function(x if x.sum() else -x))
    options = {"inputs": "1x64", "device": "cpu", "train": train}
    result = vgganalyze.memory(module, fit="400KiB", **options)
    assert max(batch_sizes) <= 5 < result.max_batch
    assert ("approximate" in result.render()) == bool(tolerance)
    at_max, above_max = (
        vgganalyze.memory(module, batch=result.max_batch + n, **options).peak_bytes for n in (0, 1)
    )
    assert at_max * (1 - tolerance) <= 400 * 2**10 < above_max * (1 + tolerance)


def test_training_on_integer_inputs_loads_only_small_batches(batch_sizes):
    module = nn.Sequential(nn.Embedding(10, 8), nn.Flatten(), nn.Linear(128, 10))
    result = vgganalyze.memory(module, inputs="1x16:int64", train=True, device="t4")
    assert batch_sizes == [2, 3] and result.max_batch > 10**6


def test_named_gpu_has_a_verdict_when_the_batch_size_cannot_change():
    module = Net(lambda x, linear: linear(x.view(7, 64)), nn.Linear(64, 64))
    result = vgganalyze.memory(module, inputs="7x64", device="t4")
    assert (result.fits, result.max_batch) == (True, None)
    assert "The largest batch is unknown" in result.render()


@pytest.mark.parametrize("name", ["vgg13_bn", "resnet32ts"])
def test_max_batch_lies_between_the_batches_that_ran_and_failed_on_an_rtx3090(name):
    """benchmarks/max_batch_accuracy.py scores every row."""
    size, batch = (int(TIMM_ROWS[name][key]) for key in ("size", "batch"))
    options = {"train": True, "amp": "fp16", "device": "rtx3090", "batch": 2}
    result = vgganalyze.memory(f"timm:{name}", size=size, **options)
    assert batch <= result.max_batch < NEXT_BATCH_SIZE[batch]
