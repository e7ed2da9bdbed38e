"""A repeated operator call gives the graph that its rule gives, and nothing else shares its key."""

import pytest
import torch
from operator_calls import GENERATORS, CallSampler
from oracles import Net
from test_pytorch_rules import FunctionCall, run_kernel

import vgganalyze
from vgganalyze.graph.serialization import serialize_graph
from vgganalyze.readers.pytorch import tracer


def trace_call(function, arguments):
    module, inputs = FunctionCall(function), (torch.zeros(1), arguments)
    return serialize_graph(vgganalyze.analyze(module, inputs=inputs).graph)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", GENERATORS)
def test_replayed_call_gives_the_same_graph(name, monkeypatch):
    calls = [GENERATORS[name](CallSampler(seed)) for seed in range(1000, 1025)]
    calls = [call for call in calls if run_kernel(*call) is not None]
    for call in calls:
        trace_call(*call)
    replayed = [trace_call(*call) for call in calls]
    monkeypatch.setattr(tracer, "get_cached_results", lambda _: None)
    assert calls
    assert replayed == [trace_call(*call) for call in calls]


SIMILAR_CALLS = {
    "scalar type": (lambda x: x.long() * 1, lambda x: x.long() * 1.0),
    "strides": (lambda x: x.relu().flatten(), lambda x: x.t().relu().flatten()),
    "keyword": (lambda x: x.sum(0, dtype=torch.half), lambda x: x.sum(0, dtype=torch.double)),
    "storage offset": (lambda x: x[:3].t(), lambda x: x[3:].t()),
}


@pytest.mark.parametrize("name", SIMILAR_CALLS)
def test_similar_calls_keep_their_own_layouts(name, capsys):
    def print_layouts(x):
        results = [function(x) for function in SIMILAR_CALLS[name] * 2]
        print([(y.shape, y.dtype, y.stride(), y.storage_offset()) for y in results])
        return results

    print_layouts(torch.rand(6, 6))
    expected = capsys.readouterr().out
    vgganalyze.analyze(Net(print_layouts), inputs=(6, 6))
    assert capsys.readouterr().out == expected


def test_call_with_one_tensor_in_every_position_does_not_fix_the_operand_order():
    vgganalyze.analyze(Net(lambda x: torch.addmm(x, x, x)), inputs=(7, 7))
    module = Net(lambda x: torch.addmm(x, x.relu(), x.tanh()))
    product = vgganalyze.analyze(module, inputs=(7, 7)).graph.nodes[-1]
    assert [value.role for value in product.inputs] == ["activation", "activation", "input"]


def test_result_follows_the_default_dtype():
    module, x = Net(lambda x: x / x.clone()), torch.ones(3, 3, dtype=torch.int64)
    assert vgganalyze.analyze(module, inputs=x).graph.outputs[0].dtype == "float32"
    torch.set_default_dtype(torch.float64)
    try:
        assert vgganalyze.analyze(module, inputs=x).graph.outputs[0].dtype == "float64"
    finally:
        torch.set_default_dtype(torch.float32)
