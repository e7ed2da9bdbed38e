"""Each op's memory rule, against real CPU steps in which that op's tensors dominate."""

from functools import partial

import pytest
import torch
from derived_steps import derive_timeline
from oracles import Net
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence

from vgganalyze.runtime.memory_profiler import measure_peak_bytes

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

ACTIVATIONS = """
    celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu
    relu6 selu sigmoid silu softplus softshrink softsign tanh
"""
UNARY_FUNCTIONS = """
    abs acos acosh asin asinh atan atanh cos cosh erf erfc erfinv exp exp2 expm1 floor log log10
    log1p log2 nan_to_num neg reciprocal rsqrt sin sinh sqrt square tan tril
"""
BINARY_FUNCTIONS = "add atan2 div fmod hypot logaddexp maximum minimum mul pow remainder sub"
REDUCTIONS = "amax cumprod cumsum log_softmax logcumsumexp logsumexp mean prod softmax std sum var"


def run_attention(x, value_size=4, **options):
    query, key, value = (x[..., :size].clone() for size in (4, 4, value_size))
    return F.scaled_dot_product_attention(query, key, value, **options)


FUNCTIONS = {
    **{name: getattr(F, name) for name in ACTIVATIONS.split()},
    **{name: getattr(torch, name) for name in UNARY_FUNCTIONS.split()},
    **{n: lambda x, n=n: getattr(torch, n)(x, x.flip(0)) for n in BINARY_FUNCTIONS.split()},
    **{name: partial(getattr(torch, name), dim=1) for name in REDUCTIONS.split()},
    **{
        f"{mode} padding": partial(F.pad, pad=(2, 2, 2, 2), mode=mode)
        for mode in ("constant", "reflect", "replicate", "circular")
    },
    "rrelu": lambda x: F.rrelu(x, training=torch.is_grad_enabled()),
    "prelu": lambda x: F.prelu(x, torch.ones(1)),
    "clamp": lambda x: x.clamp(0, 1),
    "where": lambda x: torch.where(x > 0, x, -x),
    "lerp": lambda x: x.lerp(-x, 0.3),
    "in-place silu": lambda x: F.silu(x.clone(), inplace=True),
    "max": lambda x: x.max(1).values,
    "sort": lambda x: x.sort().values,
    "topk": lambda x: x.topk(8).values,
    "gather": lambda x: x.gather(1, x.argmax(1, keepdim=True).expand_as(x)),
    "scatter": lambda x: x.scatter(1, x.argmax(1, keepdim=True), 0.0),
    "chunk": lambda x: torch.add(*x.chunk(2, 1)),
    "split with an unused piece": lambda x: x.split([96, 32], 1)[0].sigmoid(),
    "unbind": lambda x: torch.stack(x.unbind(2)[::-1], 1),
    "flip": lambda x: x.flip(2, 3),
    "fold": lambda x: F.fold(F.unfold(x, 3), 16, 3),
    "fft": lambda x: torch.fft.irfft2(torch.fft.rfft2(x)),
    "grid_sample": lambda x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), align_corners=True),
    "adaptive max pool": lambda x: F.adaptive_max_pool2d(x, 14),
    "max unpool": lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
    "layer_norm": lambda x: F.layer_norm(x, (16,)),
    "rms_norm": lambda x: F.rms_norm(x, (16,)),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "Boolean attention mask": lambda x: run_attention(x, attn_mask=x.detach() > 0),
    "learned attention mask": lambda x: run_attention(x, attn_mask=x),
    "attention dropout": partial(run_attention, dropout_p=0.1),
    "unequal head sizes": partial(run_attention, value_size=2),
}


def assert_peaks_match(module, x):
    for optimizer in (None, "sgd"):
        predicted = derive_timeline(module, x, train=bool(optimizer)).peak.nbytes
        measured = measure_peak_bytes(module, (x,), {}, optimizer)
        assert predicted == pytest.approx(measured, rel=0.03), optimizer


def measure_saved_bytes(module, x):
    storages = {}

    def record_storage(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
        module.train()(x)
    return sum(storages.values())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_operator_allocates_and_saves_what_pytorch_does(name):
    """The sigmoid saves the operator's input, so a rule cannot pass that off as its output."""

    def forward(x, conv, activation):
        return FUNCTIONS[name](activation(conv(x))).flatten(1)[:, :2].clone()

    x = torch.rand(2, 1, 16, 16)
    assert_peaks_match(Net(forward, nn.Conv2d(1, 128, 1), nn.Identity()), x)
    module = Net(forward, nn.Conv2d(1, 128, 1), nn.Sigmoid())
    saved_bytes = derive_timeline(module, x).maxima.saved
    assert saved_bytes == pytest.approx(measure_saved_bytes(module, x), rel=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rms_norm_with_a_weight_matches_its_decomposition(dtype):
    layers = nn.Linear(1, 256), nn.RMSNorm(256)
    module = Net(lambda x, linear, norm: norm(linear(x))[:, :2].clone(), *layers)
    assert_peaks_match(module.to(dtype), torch.rand(256, 1, dtype=dtype))


CELLS = {
    "rnn": nn.RNN,
    "gru": nn.GRU,
    "lstm": nn.LSTM,
    "projected lstm": partial(nn.LSTM, proj_size=8),
}


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((10, 16, 16, 32), {}),
        ((6, 32, 128, 16), {"bidirectional": True}),
        ((6, 32, 128, 16), {"num_layers": 3}),
        ((8, 16, 16, 32), {"num_layers": 2, "dropout": 0.2, "batch_first": True}),
        ((8, 16, 16, 32), {"num_layers": 2, "bidirectional": True, "batch_first": True}),
        ((3, 2, 64, 128), {"num_layers": 2}),  # the weights dominate
    ],
)
@pytest.mark.parametrize("cell", CELLS)
def test_recurrent_peak_is_within_3_percent(cell, sizes, options):
    step_count, batch_size, input_size, hidden_size = sizes
    time_dim = int(options.get("batch_first", False))
    layers = nn.Linear(2, input_size), CELLS[cell](input_size, hidden_size, **options)
    module = Net(lambda x, linear, rnn: rnn(linear(x))[0].mean(time_dim), *layers)
    x = torch.rand(step_count, batch_size, 2).movedim(0, time_dim).contiguous()
    assert_peaks_match(module, x)


@pytest.mark.parametrize("cell", [nn.GRU, nn.LSTM])
def test_packed_sequence_peak_is_within_3_percent(cell):
    def forward(x, rnn):
        return rnn(pack_padded_sequence(x, [24] * 8 + [12] * 8))[0].data[:16].clone()

    assert_peaks_match(Net(forward, cell(8, 32, 2)), torch.rand(24, 16, 8))


def test_estimates_are_noted():
    module, x = Net(lambda x, rnn: rnn(x)[0][-1], nn.GRU(4, 4)), torch.rand(5, 2, 4)
    assert derive_timeline(module, x).step.notes == []
    for train in (False, True):
        (note,) = derive_timeline(module, x, train, "cuda").step.notes
        assert "an estimate" in note and "cuDNN" in note
    module = Net(lambda x, linear: linear(x).median(0).values, nn.Linear(4, 4))
    assert derive_timeline(module, x, train=False).step.notes == []
    (note,) = derive_timeline(module, x).step.notes
    assert "median is an estimate" in note
