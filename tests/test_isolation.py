"""A call leaves the user's module, inputs, process state and other threads unchanged."""

import copy
import functools
import gc
import random
import signal
import subprocess
import sys
import threading
import time
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from oracles import Net, count_macs
from torch import nn

import vgganalyze


def build_convnet():
    blocks = [[nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.Dropout()] for _ in range(4)]
    return nn.Sequential(*[layer for block in blocks for layer in block])


def get_process_state():
    return (
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        warnings.filters[:],
        (torch.backends.mha.get_fastpath_enabled(), torch.backends.mkldnn.enabled),
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        torch._C._len_torch_dispatch_stack(),
        (nn.Module.__call__, random.random, sys.stdout, signal.getsignal(signal.SIGINT)),
        (sys.path[:], Path.cwd()),
    )


@pytest.mark.parametrize("function", ["analyze", "memory", "verify"])
def test_kv_cache_input_is_not_modified(function):
    config = transformers.GPT2Config(n_layer=2, n_embd=32, n_head=2, vocab_size=64)
    model, token = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[7]])
    with torch.no_grad():
        cache = model(torch.ones(1, 8, dtype=torch.long)).past_key_values
        expected = model(token, past_key_values=copy.deepcopy(cache)).logits
    getattr(vgganalyze, function)(model, inputs={"input_ids": token, "past_key_values": cache})
    assert cache.get_seq_length() == 8
    assert torch.equal(model(token, past_key_values=cache).logits, expected)


class SlottedState:
    __slots__ = ("history",)


@pytest.mark.parametrize("state_type", [types.SimpleNamespace, SlottedState])
@pytest.mark.parametrize("is_input", [False, True])
def test_object_state_is_not_modified(state_type, is_input):
    state = state_type()
    state.history = [torch.zeros(2), np.zeros(2)]

    class Stateful(nn.Linear):
        def forward(self, x, given=None):
            history = (given or self.state).history
            history[0].add_(1)
            history[1] += 1
            history.append(x)
            return super().forward(x)

    module, x = Stateful(4, 2), torch.ones(1, 4)
    module.state = state
    assert vgganalyze.analyze(module, inputs=(x, state) if is_input else x).totals.macs == 8
    assert [item.tolist() for item in state.history] == [[0, 0], [0, 0]]


@pytest.mark.parametrize("needs_values", [False, True])
def test_module_is_unchanged_while_it_is_traced(needs_values):
    module, observations = nn.Linear(256, 256), []
    weight, version = module.weight.detach().clone(), module.weight._version

    class Observer(nn.Sequential):
        def forward(self, x):
            with torch.no_grad():
                self[0].weight[0].mul_(2)
            is_written = torch.equal(self[0].weight[0], 2 * weight[0])
            observations.append((is_written, module.training, torch.equal(module.weight, weight)))
            return self[0](x * x.sum().item() if needs_values else x)

    assert vgganalyze.analyze(Observer(module), inputs=(1, 256)).totals.params == 257 * 256
    assert set(observations) == {(True, True, True)}
    assert module.weight._version == version


GLOBAL_MODEL = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)))


class CallsGlobalModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = GLOBAL_MODEL

    def forward(self, x):
        return GLOBAL_MODEL[1](x @ GLOBAL_MODEL[0].weight)


def wrap_forward(wrap):
    model = copy.deepcopy(GLOBAL_MODEL)
    model[1].forward = wrap(model[1].forward)
    return model


@pytest.mark.parametrize(
    "build_model",
    [
        CallsGlobalModel,
        lambda: wrap_forward(lambda forward: lambda x: forward(x)),
        lambda: wrap_forward(functools.partial),
        lambda: wrap_forward(torch.compile),
        lambda: (model := copy.deepcopy(GLOBAL_MODEL))[1].compile() or model,
    ],
    ids=["global", "closure", "partial", "compiled", "compiled in place"],
)
def test_reference_to_original_module_reaches_its_copy(build_model):
    model = build_model()  # in train mode, its batch norm would reject a batch of 1
    totals = vgganalyze.analyze(model, inputs=(1, 4)).totals
    assert (totals.params, totals.macs) == (20 + 8 + 15, 16 + 12)
    assert all(submodule.training for submodule in model.modules())


def test_uncopyable_attributes_are_shared():
    module = nn.Linear(4, 2)
    module.resources = [threading.Lock(), sys.stderr, (n for n in range(3)), torch]
    module.chain = functools.reduce(lambda tail, _: [tail], range(50_000), [])
    assert vgganalyze.analyze(module, inputs=(1, 4)).totals.macs == 8


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
def test_keyboard_interrupt_leaves_module_and_process_unchanged():
    script = "import test_isolation; test_isolation.interrupt_repeatedly()"  # in a main thread
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parent, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


def interrupt_repeatedly():
    module, generator, interrupt_count = build_convnet(), random.Random(0), 0
    vgganalyze.analyze(module)
    start = time.perf_counter()
    vgganalyze.analyze(module)
    duration = time.perf_counter() - start
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    expected_state, expected_keys = get_process_state(), list(module.state_dict())
    for _ in range(1000):
        try:
            signal.setitimer(signal.ITIMER_REAL, generator.uniform(1e-5, duration))
            vgganalyze.analyze(module)
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            interrupt_count += 1
        assert get_process_state() == expected_state
        assert list(module.state_dict()) == expected_keys
        assert all(submodule.training for submodule in module.modules())
    assert interrupt_count > 100


def test_concurrent_calls_agree_and_leave_process_state_unchanged():
    models = [build_convnet(), build_convnet, "torchvision:squeezenet1_1", "A"]
    expected_totals = [vgganalyze.analyze(model).totals for model in models]
    expected_state = get_process_state()
    with ThreadPoolExecutor(4) as pool:
        assert [result.totals for result in pool.map(vgganalyze.analyze, models * 4)] == (
            expected_totals * 4
        )
    assert get_process_state() == expected_state


def draw_numbers():
    return random.random(), np.random.rand(), torch.rand(()).item()


def seed_generators():
    random.seed(5)
    np.random.seed(5)
    torch.manual_seed(5)


@pytest.mark.parametrize("function", ["analyze", "verify"])
def test_other_thread_keeps_its_random_stream_warnings_and_stdout(function, capsys):
    function = getattr(vgganalyze, function)  # importing Rich draws a random number
    seed_generators()
    expected = [draw_numbers() for _ in range(100)]
    seed_generators()
    drawn = []

    def work_in_other_thread():
        drawn.append(draw_numbers())
        print("other thread")
        warnings.warn("other thread", stacklevel=1)
        assert torch.backends.mha.get_fastpath_enabled()

    class Stochastic(nn.Linear):
        def forward(self, x):
            torch.manual_seed(1)
            draw_numbers()
            pool.submit(work_in_other_thread).result()
            return super().forward(nn.functional.dropout(x))

    with ThreadPoolExecutor(1) as pool, pytest.warns(UserWarning, match="other thread"):
        pool.submit(work_in_other_thread).result()
        function(lambda: Stochastic(4, 2), inputs=(1, 4))
    drawn.append(draw_numbers())
    assert len(drawn) > 2 and drawn == expected[: len(drawn)]
    assert capsys.readouterr().out.count("other thread") == len(drawn) - 1


def test_stochastic_path_is_the_same_with_and_without_threads():
    def forward(x, *layers):
        for layer in layers:
            x = layer(x) if sum(draw_numbers()) < 1.5 else x
        return x

    module = Net(forward, *[nn.Linear(8, 8) for _ in range(30)])
    with ThreadPoolExecutor(1) as pool:
        in_thread = pool.submit(vgganalyze.analyze, module, inputs=(1, 8)).result()
    assert in_thread.to_dict() == vgganalyze.analyze(module, inputs=(1, 8)).to_dict()
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    assert in_thread.totals.macs == count_macs(module, torch.ones(1, 8))


@pytest.mark.parametrize("function", ["memory", "verify"])
def test_pending_backward_pass_stays_valid(function):
    module, x = build_convnet(), torch.rand(2, 3, 8, 8)
    loss = module(x).square().sum()
    expected = torch.autograd.grad(loss, module[0].weight, retain_graph=True)[0]
    getattr(vgganalyze, function)(module, inputs=x, train=True)
    loss.backward()
    assert torch.equal(module[0].weight.grad, expected)


def replace_table(layer):
    layer._parameters = {"weight": nn.Parameter(torch.ones(2, 8)), "bias": None}


def add_writing_hook(layer):
    def binarize_weight(module, _):
        module.weight.data = module.weight.data.sign()

    layer.register_forward_pre_hook(binarize_weight)


def replace_forward(layer):
    layer.forward = lambda x: x @ layer.weight.requires_grad_(False).mul_(2).t()


def zero_through_numpy(layer):
    layer.weight.detach().numpy()[:] = 0


LAYER_CHANGES = {
    "in place": lambda layer: layer.weight.data.zero_(),
    "data": lambda layer: setattr(layer.weight, "data", layer.weight.data * 2),
    "parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(3000, 8))),
    "table": replace_table,
    "requires_grad": lambda layer: layer.requires_grad_(False),
    "state dict": lambda layer: layer.state_dict()["weight"].zero_(),
    "initialization": lambda layer: layer.reset_parameters(),
    "deep copy": lambda layer: copy.deepcopy(layer).weight.data.zero_(),
    "hook": add_writing_hook,
    "forward": replace_forward,
    "numpy": zero_through_numpy,
}


@pytest.mark.parametrize("name", LAYER_CHANGES)
@pytest.mark.parametrize("is_tied", [False, True])
def test_change_to_a_standard_layer_reaches_only_its_copy(name, is_tied):
    def call_around_change(x, layer, other, head):
        before = layer(x)
        LAYER_CHANGES[name](layer)
        return before, layer(x), other(x), head(x)

    layers = nn.Linear(8, 3000, bias=False), nn.Linear(8, 3000, bias=False)
    if is_tied:
        layers[1].weight = layers[0].weight
    module, weight = Net(call_around_change, *layers, nn.Linear(8, 2)), layers[0].weight
    values = weight.detach().clone()
    result = vgganalyze.analyze(module, inputs=(4, 8))
    vgganalyze.memory(module, inputs=(4, 8), train=True)
    assert layers[0].weight is weight
    assert weight.requires_grad
    assert torch.equal(weight, values)
    assert not layers[0]._forward_pre_hooks
    assert result.totals.macs == count_macs(module, torch.rand(4, 8))


def test_patched_layer_class_gets_no_original_tensor(monkeypatch):
    def forward_with_binary_weight(self, x):
        self.weight.data = self.weight.data.sign()
        return nn.functional.linear(x, self.weight)

    monkeypatch.setattr(nn.Linear, "forward", forward_with_binary_weight)
    module = nn.Sequential(nn.Linear(8, 8))
    values = module[0].weight.detach().clone()
    vgganalyze.analyze(module, inputs=(4, 8))
    assert torch.equal(module[0].weight, values)


def test_norm_that_the_model_switches_to_training_keeps_its_statistics():
    module = Net(lambda x, norm: x + norm.train()(torch.arange(32.0).view(4, 8)), nn.BatchNorm1d(8))
    vgganalyze.analyze(module, inputs=(4, 8))
    assert not module.layers[0].running_mean.any()
    assert module.layers[0].num_batches_tracked == 0


def test_enclosing_autocast_region_caches_no_traced_weight():
    module, x = nn.Sequential(nn.Linear(200, 200)), torch.rand(4, 200)
    with torch.autocast("cpu"):
        expected = copy.deepcopy(module)(x)
        vgganalyze.analyze(module, inputs=x)
        assert torch.equal(module(x), expected)


def test_garbage_collection_threshold_is_raised_only_while_the_model_runs():
    class Model(nn.Module):
        def forward(self, x):
            raise ValueError(f"threshold={gc.get_threshold()[0]}")

    thresholds = gc.get_threshold()
    with pytest.raises(vgganalyze.InputError, match="threshold=200000"):
        vgganalyze.analyze(Model())
    assert gc.get_threshold() == thresholds


SEEN_LAYERS = []


def test_copy_that_outlives_its_trace_still_has_its_weights():
    module = Net(lambda x, layer: SEEN_LAYERS.append(layer) or layer(x), nn.Linear(8, 2))
    vgganalyze.analyze(module, inputs=(4, 8))
    weight = SEEN_LAYERS.pop().weight
    assert weight is not module.layers[0].weight
    assert torch.equal(weight, module.layers[0].weight)


def test_weights_are_freed_without_a_garbage_collection():
    module = build_convnet()
    reference = weakref.ref(module[0].weight)
    vgganalyze.analyze(module, inputs=(1, 3, 8, 8))
    del module
    assert reference() is None
