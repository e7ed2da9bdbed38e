"""Named GPUs, and what a step needs of one beyond its tensors."""

import pytest
from browser import find_layout_violations
from torch import nn

import vgganalyze

MIB = 2**20
# https://github.com/modal-labs/modal-client/pull/2797
NVIDIA_SMI_MIB = {"h100": 81559, "a100-80gb": 81920, "a100-40gb": 40960, "l4": 23034, "t4": 15360}


@pytest.mark.parametrize(
    ("spelling", "expected"),
    [
        ("RTX 4090", "rtx4090"),
        ("NVIDIA GeForce RTX 3090", "rtx3090"),
        ("rtx_5090", "rtx5090"),
        ("4090", "rtx4090"),
        ("RTX-4090 24GB", "rtx4090"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("H200 SXM", "h200"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("a100 80G", "a100-80gb"),
        ("Tesla T4", "t4"),
        ("nvidia-l4", "l4"),
        ("Jetson Orin Nano Super", "orin-nano-super"),
        ("CUDA:1", "cuda"),
    ],
)
def test_device_takes_usual_spellings(spelling, expected):
    assert vgganalyze.memory("conv3-8", device=spelling).to_dict()["device"] == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "a100"], "Did you mean a100-80gb or a100-40gb?"),
        (["--device", "RTX 3090 Ti"], "--fit 12GiB"),
        (["--device", "H100 PCIe"], "not 'H100 PCIe'"),
        (["--device", "t4", "--amp", "bf16"], "which t4 lacks. Use --amp fp16."),
    ],
)
def test_unknown_gpu_or_missing_dtype_exits_with_2(cli, arguments, message):
    run = cli("memory", "D", *arguments)
    assert run.status == 2 and message in run.err


def test_every_listed_device_is_accepted_and_has_sources(cli):
    devices = cli("list", "--devices", "--format", "json").json["devices"]
    assert devices == vgganalyze.presets(devices=True).to_dict()["devices"]
    for device in devices:
        assert all(device["sources"][group] for group in ("memory", "rates", "bandwidth"))
        for spelling in (device["name"], device["title"]):
            data = vgganalyze.memory("conv3-8", device=spelling).to_dict()
            assert data["fit_bytes"] == device["capacity_bytes"]
            assert data["device_parts"]["context"] == device["context_bytes"]
    capacities = {device["name"]: device["capacity_bytes"] for device in devices}
    assert all(0.97 < capacities[name] / (mib * MIB) < 1 for name, mib in NVIDIA_SMI_MIB.items())


@pytest.mark.parametrize(("device", "cublas_bytes"), [("rtx4090", 8_519_680), ("h100", 32 * MIB)])
def test_linear_layer_matches_the_closed_form(device, cublas_bytes):
    result = vgganalyze.memory(nn.Linear(1000, 1000), inputs="3x1000", device=device)
    assert result.peak_bytes == 4 * (1000 * 1000 + 1000 + 2 * 3000)
    assert result.allocated_bytes == 4_000_256 + 4096 + 2 * 12_288 + cublas_bytes
    # One segment of 20 MiB holds the weight, and one of 2 MiB the rest.
    parts = result.to_dict()["device_parts"]
    assert parts["tensors"] + parts["rounding"] + parts["fragmentation"] == 22 * MIB
    assert result.device_bytes == 22 * MIB + cublas_bytes + parts["context"] + parts["margin"]


@pytest.mark.parametrize(("groups", "expected"), [(1, 4 * (2 * 4 * 8 * 64 + 8 * 8 * 9)), (8, 0)])
@pytest.mark.parametrize("train", [False, True])
def test_convolution_workspace_holds_its_operands_unless_depthwise(groups, expected, train):
    module = nn.Conv2d(8, 8, 3, padding=1, groups=groups)
    trace = vgganalyze.memory(module, inputs="4x8x8x8", train=train).trace
    sizes = [n for n, role in zip(trace.sizes, trace.roles, strict=True) if role == "workspace"]
    assert sizes == [expected] * (1 + train) * bool(expected)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("train", [False, True])
def test_pointwise_convolution_has_a_workspace_only_with_a_stride(stride, train):
    trace = vgganalyze.memory(nn.Conv2d(8, 16, 1, stride), inputs="4x8x8x8", train=train).trace
    assert trace.roles.count("workspace") == (1 + train) * (stride > 1)


@pytest.mark.parametrize("optimizer", [None, "adam"])
@pytest.mark.parametrize("model", ["D", "timm:test_vit"])
def test_parts_start_from_the_peak_and_sum_to_device_bytes(model, optimizer):
    data = vgganalyze.memory(model, train=bool(optimizer), optimizer=optimizer, batch=8).to_dict()
    assert data["device_parts"]["tensors"] == data["peak_bytes"] < data["allocated_bytes"]
    assert sum(data["device_parts"].values()) == data["device_bytes"]
    assert min(data["device_parts"].values()) >= 0


def test_cpu_has_no_gpu_estimates():
    result = vgganalyze.memory("D", device="cpu", fit="1GiB")
    assert (result.allocated_bytes, result.device_bytes, result.fits) == (None, None, True)
    assert result.to_dict()["reserve_bytes"] == 0


def test_fit_and_reserve_override_a_named_gpu():
    result = vgganalyze.memory("D", device="h100", fit="1GiB")
    assert (result.to_dict()["fit_bytes"], result.fits) == (2**30, False)
    assert vgganalyze.memory("D", device="h100", reserve="79GiB").max_batch == 0


@pytest.mark.parametrize(("device", "amp"), [("rtx4090", "bf16"), ("t4", "fp16")])
def test_alternatives_match_the_steps_that_they_name(device, amp):
    blocks = [nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8)) for _ in range(3)]
    module = nn.Sequential(*blocks)
    options = {"inputs": "1x8", "train": True, "batch": 3 * 10**7, "device": device}
    result = vgganalyze.memory(module, **options)
    changes = {
        f"--amp {amp}": {"amp": amp},
        "--checkpointing": {"checkpointing": True},
        f"--amp {amp} --checkpointing": {"amp": amp, "checkpointing": True},
        f"--batch {result.max_batch}": {"batch": result.max_batch},
    }
    expected = [
        {"options": k, "peak_bytes": x.peak_bytes, "required_bytes": x.device_bytes, "fits": x.fits}
        for k, change in changes.items()
        for x in [vgganalyze.memory(module, **options | change)]
    ]
    assert result.fits is False and result.to_dict()["alternatives"] == expected
    assert all(text in result.render() for text in changes)


def test_step_that_fits_has_no_alternatives():
    result = vgganalyze.memory("D", train=True, device="rtx4090")
    assert result.fits and result.to_dict()["alternatives"] == []


@pytest.mark.parametrize(("batch", "medium"), [(128, "slide"), (256, "column")])
def test_chart_with_a_capacity_has_a_valid_layout(batch, medium):
    figure = vgganalyze.memory("D", train=True, batch=batch, device="t4").figure(medium)
    assert "dashed" in figure.svg and find_layout_violations(figure.svg, medium) == []


@pytest.mark.parametrize("model", ["A", "B", "D", "E", "D+bn"])
def test_inference_that_timm_ran_on_an_rtx_3090_fits(model):
    result = vgganalyze.memory(model, batch=1024, amp="fp16", device="rtx3090")
    assert result.fits and result.max_batch >= 1024
    assert result.peak_bytes <= result.allocated_bytes < result.device_bytes <= 24 * 2**30
