"""The inference peaks of irregular operators, against the live bytes of real CPU runs."""

import pytest
import torch
from oracles import Net, StorageTracker
from torch import nn
from torch.ao.quantization import quantize_dynamic
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import vgganalyze
from vgganalyze.runtime.memory_profiler import measure_peak_bytes

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.parametrize("amp", [None, "bfloat16"]),
]

IN_PLACE_CALLS = {
    "mm": lambda x: torch.mm(x, x, out=torch.empty(64, 64)),
    "matmul": lambda x: torch.matmul(x[None], x[None], out=torch.empty(1, 64, 64)),
    "cat": lambda x: torch.cat([x, x], out=torch.empty(128, 64)),
    "exp into a view": lambda x: torch.exp(x, out=torch.empty(2, 64, 64)[0]),
    "add into an operand": lambda x: torch.add(y := x.clone(), x, out=y).relu(),
    "sort": lambda x: torch.sort(x, out=(torch.empty(64, 64), torch.empty(64, 64).long())),
    "addmm_": lambda x: x.clone().addmm_(x, x),
    "addbmm_": lambda x: x.clone().addbmm_(x.view(4, 64, 16), x.view(4, 16, 64)),
    "addr_": lambda x: x.clone().addr_(x[0], x[0]),
}


@pytest.mark.parametrize("name", IN_PLACE_CALLS)
def test_call_into_a_given_tensor_allocates_nothing(name, amp):
    module, x = Net(IN_PLACE_CALLS[name]), torch.rand(64, 64)
    with torch.autocast("cpu", enabled=bool(amp)), StorageTracker(x) as tracker:
        module(x)
    result = vgganalyze.memory(module, inputs=x, amp=amp, device="cpu")
    assert result.peak_bytes == tracker.peak_bytes


def run_packed(x, rnn):
    packed = pack_padded_sequence(x, [6, 12] * 8, batch_first=True, enforce_sorted=False)
    return pad_packed_sequence(rnn(packed)[0], batch_first=True)[0]


def run_packed_data(x, rnn):
    return rnn(pack_padded_sequence(x, [16] * 6 + [2] * 6))[0].data


def attend_jagged(x):
    heads = x.unflatten(-1, (2, 8)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads)


def create_nested(layout):
    return torch.nested.nested_tensor([torch.rand(30, 16), torch.rand(70, 16)], layout=layout)


def multiply_sparse(x):
    return torch.sparse.mm(torch.eye(16).to_sparse(), x.flatten(1))


CASES = {
    "resized out": lambda: Net(lambda x: torch.add(x[None], x[:, None], out=torch.empty(0)).relu()),
    "resized product": lambda: Net(lambda x: torch.matmul(x, x.mT, out=torch.empty(0))),
    "sparse.mm": lambda: Net(multiply_sparse),
    "to_sparse": lambda: Net(lambda x: x.to_sparse().relu().to_dense()),
    "gru": lambda: Net(lambda x, rnn: rnn(x)[0], nn.GRU(8, 32, 2, bidirectional=True)),
    "rnn": lambda: Net(lambda x, rnn: rnn(x)[0], nn.RNN(8, 32, batch_first=True)),
    "packed gru": lambda: Net(run_packed, nn.GRU(8, 32, 2, bidirectional=True)),
    "packed lstm": lambda: Net(run_packed_data, nn.LSTM(8, 32, bidirectional=True)),
    "quantized mlp": lambda: quantize_dynamic(nn.Sequential(nn.Linear(8, 256), nn.ReLU())),
    "quantized gru": lambda: quantize_dynamic(Net(lambda x, rnn: rnn(x)[0], nn.GRU(8, 32))),
    "jagged attention": lambda: (Net(attend_jagged), create_nested(torch.jagged)),
    "nested linear": lambda: (nn.Sequential(nn.Linear(16, 64)), create_nested(torch.strided)),
}


@pytest.mark.parametrize("name", CASES)
def test_peak_equals_that_of_a_real_run(name, amp):
    case = CASES[name]()
    module, x = case if isinstance(case, tuple) else (case, torch.rand(16, 12, 8))
    result = vgganalyze.memory(module, inputs=x, amp=amp, device="cpu")
    assert result.peak_bytes == measure_peak_bytes(module, (x,), {}, amp=amp)
    assert result.to_dict()["macs"] == vgganalyze.analyze(module, inputs=x).totals.macs
