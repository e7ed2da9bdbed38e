"""The recorded training step of a PyTorch module, against real CPU steps."""

import copy
from itertools import accumulate

import peft
import pytest
import timm
import torch
import transformers
from oracles import Net, StorageTracker
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import vgganalyze

pytestmark = pytest.mark.filterwarnings("ignore")


def measure_step(model, inputs, amp=False):
    """Track a second SGD step. Keyword `inputs` use the model's own loss."""
    model, targets = copy.deepcopy(model).train(), []
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 1e-6, 0.9)

    def compute_loss():
        if isinstance(inputs, dict):
            return model(**inputs).loss
        logits = model(inputs)
        logits = logits.flatten(0, 1) if logits.dim() == 3 else logits
        targets[:] = targets or [torch.zeros(len(logits), *logits.shape[2:], dtype=torch.int64)]
        return F.cross_entropy(logits, targets[0])

    def run_step():
        torch.autocast("cpu", torch.bfloat16, amp)(compute_loss)().backward()
        optimizer.step()
        optimizer.zero_grad()

    run_step()
    state = [*model.parameters(), *model.buffers(), inputs, targets, [*optimizer.state.values()]]
    with StorageTracker(state) as tracker:
        run_step()
    return tracker


def predict_step(model, inputs, device="cpu", **options):
    return vgganalyze.memory(model, inputs=inputs, train=True, device=device, **options)


def build_mlp(call_block=nn.Module.__call__):
    def run_blocks(x, stem, *blocks):
        x = stem(x)
        for block in blocks:
            x = call_block(block, x)
        return x.float()

    blocks = [nn.Sequential(nn.Linear(16, 128), nn.GELU(), nn.Linear(128, 16)) for _ in range(6)]
    return Net(run_blocks, nn.Linear(16, 16), *blocks), torch.randn(512, 16)


def build_convnet(create_layer):
    return nn.Sequential(nn.Conv2d(2, 8, 1), create_layer(), create_layer()), torch.randn(
        4, 2, 24, 24
    )


def build_recurrent(layer):
    return Net(lambda x, a, b: b(a(x)[0]), layer, nn.LazyLinear(5)), torch.randn(20, 32, 24)


def build_llama(dtype=torch.float32, **inputs):
    config = transformers.LlamaConfig(
        vocab_size=1000, hidden_size=32, intermediate_size=96, num_hidden_layers=3,
        num_attention_heads=4, num_key_value_heads=2, use_cache=False,
    )  # fmt: skip
    tokens = torch.randint(1000, (2, 64))
    return transformers.LlamaForCausalLM(config).to(dtype), {
        "input_ids": tokens,
        "labels": tokens,
        **inputs,
    }


class RecomputedMish(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * torch.tanh(torch.log(1 + torch.exp(x)))

    @staticmethod
    def backward(context, gradient):
        return torch.ops.aten.mish_backward(gradient, *context.saved_tensors)


def run_with_half_precision_saves(block, x):
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float):
        return block(x)


MODELS = {
    "checkpoint": lambda: build_mlp(lambda f, x: checkpoint(f, x, use_reentrant=False)),
    "reentrant checkpoint": lambda: build_mlp(lambda f, x: checkpoint(f, x, use_reentrant=True)),
    "custom function": lambda: build_mlp(lambda f, x: f[2](RecomputedMish.apply(f[0](x)))),
    "autocast in forward": lambda: build_mlp(torch.autocast("cpu")(lambda f, x: f(x))),
    "saved tensor hooks": lambda: build_mlp(run_with_half_precision_saves),
    "data-dependent": lambda: build_mlp(lambda f, x: f(x[x[:, 0] > -1e9])),
    "reflection padding": lambda: build_convnet(
        lambda: nn.Conv2d(8, 8, 3, 1, 1, padding_mode="reflect")
    ),
    "fold": lambda: build_convnet(lambda: Net(lambda x: F.fold(F.unfold(x, 3), 24, 3))),
    "boolean mask": lambda: build_convnet(
        lambda: Net(lambda x: F.scaled_dot_product_attention(x, x, x, x.detach() > 0))
    ),
    "lstm": lambda: build_recurrent(nn.LSTM(24, 40, 2, bidirectional=True)),
    "gru": lambda: build_recurrent(nn.GRU(24, 40, 2)),
    "rnn": lambda: build_recurrent(nn.RNN(24, 40)),
    "own loss": lambda: build_llama(torch.bfloat16),
    "padding mask": lambda: build_llama(attention_mask=torch.ones(2, 64).tril(40).long()),
}


@pytest.mark.parametrize("name", MODELS)
def test_peak_matches_a_real_step(name):
    model, inputs = MODELS[name]()
    result = predict_step(model, inputs)
    if name in ("lstm", "gru", "rnn"):
        model(inputs)  # initializes the lazy head
    assert result.peak_bytes == pytest.approx(measure_step(model, inputs).peak_bytes, rel=0.01)
    assert ("run for real" in result.render()) == (name == "data-dependent")


@pytest.mark.parametrize("name", ["checkpoint", "reentrant checkpoint", "reflection padding"])
def test_macs_match_a_real_step(name):
    model, inputs = MODELS[name]()
    assert predict_step(model, inputs).to_dict()["macs"] == measure_step(model, inputs).macs


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_fused_recurrent_kernel_costs_three_forward_passes(device):
    result = predict_step(nn.LSTM(24, 40, 2), (20, 8, 24), device)
    assert result.to_dict()["macs"] == 3 * 20 * 8 * 4 * 40 * (24 + 40 + 40 + 40)


def test_amp_matches_a_real_step():
    model, inputs = build_llama()
    expected = measure_step(model, inputs, amp=True).peak_bytes
    assert predict_step(model, inputs, amp="bf16").peak_bytes == pytest.approx(expected, rel=0.01)


def test_dtype_option_matches_a_converted_module():
    model, x = build_mlp()
    expected = measure_step(copy.deepcopy(model).bfloat16(), x.bfloat16()).peak_bytes
    assert predict_step(model, x, dtype="bf16").peak_bytes == pytest.approx(expected, rel=0.01)


def test_checkpointing_wraps_repeated_blocks():
    result = predict_step(*build_mlp(), checkpointing=True)
    expected = measure_step(*MODELS["checkpoint"]())
    assert result.peak_bytes == pytest.approx(expected.peak_bytes, rel=0.01)
    assert result.to_dict()["macs"] == expected.macs


@pytest.mark.parametrize("library", ["transformers", "timm"])
def test_checkpointing_uses_the_switch_of_a_copy(library):
    timm_model = timm.create_model("test_vit", img_size=64), torch.randn(16, 3, 64, 64)
    model, inputs = timm_model if library == "timm" else build_llama()
    before = predict_step(model, inputs).peak_bytes
    actual = predict_step(model, inputs, checkpointing=True).peak_bytes
    assert predict_step(model, inputs).peak_bytes == before > actual
    model.set_grad_checkpointing() if library == "timm" else model.gradient_checkpointing_enable()
    assert actual == pytest.approx(measure_step(model, inputs).peak_bytes, rel=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora_matches_peft(dtype, checkpointing):
    model, inputs = build_llama(dtype)
    result = predict_step(model, inputs, lora=8, checkpointing=checkpointing)
    assert all(parameter.requires_grad for parameter in model.parameters())
    if checkpointing:
        model.gradient_checkpointing_enable()
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    assert result.to_dict()["gradient_bytes"] == 4 * adapted.get_nb_trainable_parameters()[0]
    assert result.peak_bytes == pytest.approx(measure_step(adapted, inputs).peak_bytes, rel=0.01)


def test_lora_needs_a_linear_layer_before_the_head():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(144, 5))
    with pytest.raises(vgganalyze.InputError, match="--lora 4 adapts linear layers"):
        predict_step(model, (2, 3, 8, 8), lora=4)


def test_sparse_gradient_holds_only_used_rows():
    model = nn.Sequential(nn.Embedding(200_000, 32, sparse=True), nn.Flatten(), nn.Linear(256, 10))
    tokens = torch.zeros(16, 8, dtype=torch.int64)
    result = predict_step(model, tokens).to_dict()
    assert result["gradient_bytes"] == pytest.approx(128 * (32 * 4 + 8) + 2570 * 4, rel=0.05)
    with pytest.raises(vgganalyze.InputError, match="Adam rejects the sparse gradients"):
        predict_step(model, tokens, optimizer="adam")


def test_step_needs_no_memory_for_its_tensors():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(2**17, 2**17, bias=False) for _ in range(4)))
    result = predict_step(model, (2**20, 2**17)).to_dict()
    assert result["gradient_bytes"] == result["weight_bytes"] == 4 * 4 * 2**34
    assert result["macs"] == (3 * 4 - 1) * 2**54


@pytest.mark.parametrize("options", [{}, {"amp": "bf16"}, {"optimizer": "adam"}], ids=str)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_recorded_step_equals_the_derived_one_on_vgg16(device, options):
    with torch.device("meta"):
        module = vgganalyze.build("D")
    derived = vgganalyze.memory("D", train=True, batch=16, device=device, **options)
    recorded = predict_step(module, (16, 3, 224, 224), device, **options)
    assert (recorded.timeline.step.is_recorded, derived.timeline.step.is_recorded) == (True, False)
    for key in ("peak_bytes", "saved_bytes", "gradient_bytes", "optimizer_bytes", "macs"):
        assert recorded.to_dict()[key] == pytest.approx(derived.to_dict()[key], rel=1e-5), key


GLOBAL_SCALE = nn.Parameter(torch.ones(16))
GLOBAL_CALL_COUNT = torch.zeros(())


def run_with_globals(x, linear, norm):
    GLOBAL_CALL_COUNT.add_(1)
    return norm(linear(x) * GLOBAL_SCALE)[x[:, 0] > -1e9 if len(x) == 3 else slice(None)]


@pytest.mark.parametrize("batch_size", [3, 4], ids=["real", "dataless"])
def test_step_modifies_no_tensor_of_the_user(batch_size):
    model = Net(run_with_globals, nn.Linear(2000, 16), nn.BatchNorm1d(16)).eval()
    x, state = torch.randn(batch_size, 2000, requires_grad=True), copy.deepcopy(model.state_dict())
    random_state = torch.get_rng_state()
    result = predict_step(model, x).to_dict()
    assert result["gradient_bytes"] == 4 * (2000 * 16 + 4 * 16)
    assert all(tensor.grad is None for tensor in (x, GLOBAL_SCALE, *model.parameters()))
    assert GLOBAL_CALL_COUNT == 0 and torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_error_in_the_backward_pass_names_its_cause():
    model = Net(lambda x, a: a(x).sigmoid().mul_(2), nn.Linear(4, 4))
    with pytest.raises(vgganalyze.InputError, match="modified by an inplace operation"):
        predict_step(model, (2, 4))


def list_cuda_kernels(function, layer, shape, **options):
    module = Net(lambda x, a: function(a(x)), layer)
    kernels = predict_step(module, shape, "cuda", **options).timeline.step.kernels
    return {kernel.name: kernel for kernel in kernels}


@pytest.mark.parametrize(
    ("amp", "has_mask", "head_size", "expected_kernel"),
    [
        ("fp16", False, 64, "_scaled_dot_product_flash_attention"),
        ("fp16", False, 20, "_scaled_dot_product_flash_attention"),
        ("fp16", True, 64, "_scaled_dot_product_efficient_attention"),
        (None, False, 64, "_scaled_dot_product_efficient_attention"),
        (None, False, 30, "bmm"),
    ],
)
def test_cuda_attention_follows_the_constraints_of_its_kernels(
    amp, has_mask, head_size, expected_kernel
):
    """The constraints are those of `sdp_utils.cpp` in PyTorch's CUDA source."""
    mask = torch.ones(50, 50, dtype=torch.bool) if has_mask else None
    kernels = list_cuda_kernels(
        lambda x: F.scaled_dot_product_attention(x, x, x, mask, 0.1),
        nn.Linear(8, head_size), (2, 4, 50, 8), amp=amp,
    )  # fmt: skip
    assert expected_kernel in kernels


def test_cuda_dropout_saves_one_byte_for_each_element():
    kernel = list_cuda_kernels(F.dropout, nn.Linear(8, 100), (6, 8))["native_dropout"]
    assert [storage.nbytes for storage in kernel.allocated if storage.saved_during] == [600]


@pytest.mark.parametrize(
    ("function", "name", "expected_dtype"),
    [
        (torch.expm1, "expm1", "float32"),
        (lambda x: F.layer_norm(x, (8,)), "native_layer_norm", "float32"),
        (lambda x: x.softmax(-1), "_softmax", "float32"),
        (torch.tanh, "tanh", "float16"),
        (lambda x: F.avg_pool3d(x[None, None], 2), "avg_pool3d", "float16"),  # float32 on the CPU
    ],
)
def test_cuda_autocast_uses_its_own_lists(function, name, expected_dtype):
    kernels = list_cuda_kernels(function, nn.Linear(8, 8), (4, 6, 8), amp="fp16")
    assert kernels[name].outputs[0].dtype == expected_dtype


def test_cuda_autocast_inside_forward_applies_without_a_gpu():
    def run_block(block, x):
        with torch.autocast("cuda"):
            return block(x)

    kernels = predict_step(*build_mlp(run_block), "cuda").timeline.step.kernels
    assert {kernel.outputs[0].dtype for kernel in kernels if kernel.name == "gelu"} == {"float16"}


def test_saved_bytes_are_attributed_to_their_layers():
    layer = nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True)
    saved = {row.name: row.saved_bytes for row in predict_step(layer, (8, 10, 32)).layers}
    assert saved["linear1"] == 8 * 10 * 64 * 4
    assert saved["self_attn.attention"] == 8 * 10 * (32 + 4) * 4  # its output and log-sum-exp


def test_step_with_a_higher_order_operator_is_derived_and_says_so():
    model = Net(lambda x, a: flex_attention(*[a(x)] * 3), nn.Linear(16, 16))
    step = predict_step(model, (2, 2, 8, 16)).timeline.step
    assert not step.is_recorded and "estimate" in step.notes[0]


def test_large_step_that_needs_values_is_derived(monkeypatch):
    monkeypatch.setattr("vgganalyze.readers.pytorch.step.recording.MAX_REAL_STEP_BYTES", 10**6)
    step = predict_step(*MODELS["data-dependent"]()).timeline.step
    assert not step.is_recorded and "estimate" in step.notes[0]


def test_jagged_step_counts_stored_rows():
    rows = torch.nested.nested_tensor([torch.rand(3, 16), torch.rand(7, 16)], layout=torch.jagged)
    assert predict_step(nn.Linear(16, 8), rows).to_dict()["macs"] == 2 * 10 * 16 * 8


@pytest.mark.parametrize("amp", [None, "bf16"])
def test_lora_adapts_stacked_experts_as_peft_does(amp):
    config = transformers.MixtralConfig(
        vocab_size=200, hidden_size=64, intermediate_size=128, num_hidden_layers=2,
        num_attention_heads=4, num_key_value_heads=2, num_local_experts=4, use_cache=False,
    )  # fmt: skip
    model, inputs = (
        transformers.MixtralForCausalLM(config),
        dict.fromkeys(("input_ids", "labels"), torch.randint(200, (2, 64))),
    )
    result = predict_step(model, inputs, lora=8, amp=amp)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    assert result.to_dict()["gradient_bytes"] == 4 * adapted.get_nb_trainable_parameters()[0]
    assert result.peak_bytes == pytest.approx(
        measure_step(adapted, inputs, bool(amp)).peak_bytes, rel=0.03
    )


def test_cuda_attention_is_fused_for_grouped_queries_in_float32():
    def attend(x):
        return F.scaled_dot_product_attention(x, x[:, :2], x[:, :2], enable_gqa=True)

    kernels = list_cuda_kernels(attend, nn.Linear(8, 64), (2, 4, 50, 8))
    assert "_scaled_dot_product_efficient_attention_backward" in kernels


def test_cuda_attention_is_fused_without_a_batch_dimension():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    kernels = list_cuda_kernels(attend, nn.Linear(8, 64), (4, 50, 8))
    assert "_scaled_dot_product_efficient_attention_backward" in kernels


def test_cuda_step_adds_gradients_in_place_as_the_allocator_measures():
    """The profiler sees the CPU allocator, and needs no dispatch mode."""

    def use_three_times(x, linear):
        features = linear(x)
        return sum((features * scale)[:, 0] for scale in (2, 3, 4))

    model = Net(use_three_times, nn.Linear(4, 64, bias=False))
    x, target = torch.randn(8, 1000, 4), torch.zeros(8, dtype=torch.int64)
    loss = F.cross_entropy(model(x), target)
    with torch.profiler.profile(profile_memory=True) as profile:
        loss.backward()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    expected = max(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))
    snapshots = predict_step(model, x, "cuda").timeline.snapshots
    actual = max(s.nbytes for s in snapshots if s.phase == "backward") - x.nbytes
    assert actual == pytest.approx(expected, rel=0.01)
    assert expected == pytest.approx(3 * 8 * 1000 * 64 * 4, rel=0.01)


def test_inference_with_labels_follows_cpu_autocast():
    model, inputs = build_llama()
    state = [*model.parameters(), *model.buffers(), inputs]
    with torch.no_grad(), torch.autocast("cpu"), StorageTracker(state) as tracker:
        model.eval()(**inputs)
    result = vgganalyze.memory(model, inputs=inputs, amp="bf16", device="cpu")
    assert result.peak_bytes == pytest.approx(tracker.peak_bytes, rel=0.05)


def test_real_dropout_leaves_the_generator_alone_while_other_threads_run(monkeypatch):
    monkeypatch.setattr("vgganalyze.isolation.random_state.is_single_threaded", lambda: False)
    model, x = build_mlp(lambda block, x: F.dropout(block(x[x[:, 0] > -1e9])))
    random_state = torch.get_rng_state()
    assert predict_step(model, x, "cuda").timeline.step.is_real
    assert torch.equal(torch.get_rng_state(), random_state)
