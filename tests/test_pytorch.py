"""The PyTorch reader: counts, isolation of the caller's module, and error reporting."""

import copy
import json
import random
import subprocess
import sys
import textwrap

import pytest
import torch
from oracles import Net, count_macs, count_params
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint
from torchvision import models

import vgganalyze
from vgganalyze import InputError


def run_packed_sequence(x, rnn):
    return rnn(nn.utils.rnn.pack_padded_sequence(x, [5, 3], batch_first=True))[0].data


def route_by_value(x, gate, a, b):
    x = x.flatten(0, 1)
    mask = gate(x)[:, 0] > -1e9
    return torch.cat([a(x[mask]), b(x[~mask])])


def assign_slices(x, linear):
    out = torch.zeros(2, 5, 8)
    for step in range(5):
        out[:, step] = linear(x[:, step])
    return out


def run_grouped_query_attention(x):
    return F.scaled_dot_product_attention(x, x[:, :2], x[:, :2], is_causal=True, enable_gqa=True)


def build_conv(*arguments, **options):
    return nn.Conv2d(4, 6, *arguments or (3,), **options)


TOKENS, IMAGE = (2, 5, 8), (2, 4, 12, 12)
COUNTED_MODELS = {
    "gru": (nn.GRU(8, 6, 2, bidirectional=True), TOKENS),
    "projected lstm": (nn.LSTM(8, 6, 2, proj_size=3, batch_first=True), TOKENS),
    "rnn without bias": (nn.RNN(8, 6, bias=False, nonlinearity="relu"), TOKENS),
    "packed sequences": (Net(run_packed_sequence, nn.LSTM(8, 6)), TOKENS),
    "cells": (Net(lambda x, a, b: b(a(x[:, 0])[0]), nn.LSTMCell(8, 6), nn.GRUCell(6, 4)), TOKENS),
    "transformer": (
        Net(lambda x, t: t(x, x[:, :3]), nn.Transformer(8, 2, 1, 1, 16, batch_first=True)),
        TOKENS,
    ),
    "cross attention": (
        Net(
            lambda x, a: a(x, x[..., :4], x[..., :6])[0],
            nn.MultiheadAttention(8, 2, kdim=4, vdim=6, add_bias_kv=True),
        ),
        TOKENS,
    ),
    "grouped queries": (Net(run_grouped_query_attention), IMAGE),
    "einsum of three": (Net(lambda x: torch.einsum("bij,bkj,bkl->bil", x, x, x)), TOKENS),
    "tensordot": (Net(lambda x: torch.tensordot(x, x, ([0, 2], [0, 2]))), TOKENS),
    "routing by value": (
        Net(route_by_value, nn.Linear(8, 1), nn.Linear(8, 3), nn.Linear(8, 3)),
        TOKENS,
    ),
    "slice assignment": (Net(assign_slices, nn.Linear(8, 8)), TOKENS),
    "checkpointed": (Net(lambda x, a: checkpoint(a, x, use_reentrant=False), build_conv()), IMAGE),
    "weight norm": (parametrizations.weight_norm(build_conv()), IMAGE),
    "circular padding": (build_conv(padding=2, padding_mode="circular"), IMAGE),
    "grouped transposed 3d": (nn.ConvTranspose3d(2, 4, 3, 2, 1, 1, 2), (1, *IMAGE)),
    "unbatched": (build_conv(), IMAGE[1:]),
    "unfold": (Net(lambda x, a: F.fold(a(F.unfold(x, 3).mT).mT, 12, 3), nn.Linear(36, 18)), IMAGE),
    "fx": (torch.fx.symbolic_trace(nn.Sequential(build_conv(), nn.ReLU())), IMAGE),
    "data parallel": (nn.DataParallel(build_conv()), IMAGE),
}


@pytest.mark.parametrize("name", COUNTED_MODELS)
def test_counts_match_a_real_run(name):
    module, shape = COUNTED_MODELS[name]
    result = vgganalyze.analyze(module, inputs=shape)
    assert result.uncounted == ()
    assert result.totals.params == count_params(module)
    assert result.totals.macs == count_macs(module, torch.rand(shape)) > 0
    assert sum(layer.macs for layer in result.layers) == result.totals.macs
    assert "Total" in result.render()


def test_flex_attention_and_cond_are_counted():
    def forward(x, linear):
        return torch.cond(x.sum() > 0, linear, torch.sin, (flex_attention(x, x, x),))

    equivalent = Net(lambda x, a: a(F.scaled_dot_product_attention(x, x, x)), nn.Linear(12, 12))
    result = vgganalyze.analyze(Net(forward, *equivalent.layers), inputs=IMAGE)
    assert (result.totals.macs, result.uncounted) == (count_macs(equivalent, torch.rand(IMAGE)), ())


@pytest.mark.filterwarnings("ignore")
def test_quantized_weights_are_counted_at_their_bit_width():
    from torch.ao import quantization as ao

    layers = [build_conv(), nn.ReLU(), nn.Flatten(), nn.Linear(600, 3)]
    float_model, x = (
        nn.Sequential(ao.QuantStub(), *layers, ao.DeQuantStub()).eval(),
        torch.rand(IMAGE),
    )
    fused = ao.fuse_modules(float_model, ["1", "2"])
    fused.qconfig = ao.get_default_qconfig(torch.backends.quantized.engine)
    (observed := ao.prepare(fused))(x)
    for module in (ao.convert(observed), ao.quantize_dynamic(float_model)):
        result = vgganalyze.analyze(module, inputs=x)
        assert (result.totals.params, result.uncounted) == (count_params(float_model), ())
        assert result.totals.macs == count_macs(float_model, x)
        assert result.totals.weight_bytes < 1.5 * count_params(float_model)


@pytest.mark.parametrize(
    "command", ["analyze", "memory", "explain", "scales", "stacks", "check", "compare"]
)
def test_every_result_notes_data_dependent_tracing(command):
    module = Net(lambda x, a: a(x) if x.mean() < 10 else x, nn.Conv2d(3, 4, 3))
    models = [module, "A"] if command == "compare" else [module]
    result = getattr(vgganalyze, command)(
        *models, **{"max_macs": "1G"} if command == "check" else {}
    )
    assert "run for real" in " ".join(result.render().split())
    assert "run for real" in result.render("json")


def test_bilinear_macs_match_the_formula():
    result = vgganalyze.analyze(nn.Bilinear(3, 4, 5), inputs=[(2, 3), (2, 4)])
    assert result.uncounted == ()
    assert result.totals.macs == 2 * (5 * 3 * 4 + 5 * 4)  # each of 5 matrices, then a dot product


def test_unknown_operator_is_listed_and_totals_are_lower_bounds():
    result = vgganalyze.analyze(Net(torch.linalg.inv), inputs=(4, 4))
    assert [item["op"] for item in result.to_dict()["uncounted"]] == ["aten::linalg_inv_ex"]
    assert "lower bounds" in result.render() and "at least" in result.render()


@pytest.mark.parametrize(
    "name",
    ["googlenet", "inception_v3", "densenet121", "mobilenet_v3_small", "regnet_y_400mf", "swin_t",
     "convnext_tiny", "vit_h_14", "fcn_resnet50", "r2plus1d_18"],
)  # fmt: skip
def test_totals_match_published_torchvision_metrics(name):
    result, metadata = (
        vgganalyze.analyze(f"torchvision:{name}"),
        models.get_model_weights(name).DEFAULT.meta,
    )
    assert (result.totals.params, round(result.totals.macs / 1e9, 3)) == (
        metadata["num_params"],
        metadata["_ops"],
    )
    assert not result.uncounted and not result.graph.warning


def test_detector_is_traced_with_real_tensors_and_a_note():
    name = "ssdlite320_mobilenet_v3_large"
    result = vgganalyze.analyze(f"torchvision:{name}")
    assert result.totals.params == models.get_model_weights(name).DEFAULT.meta["num_params"]
    assert "can depend on them" in " ".join(result.render().split())


@pytest.mark.parametrize("name", ["test_vit", "test_nfnet", "test_convnext", "levit_128s"])
def test_timm_counts_match_a_real_run(name):
    import timm

    module, result = timm.create_model(name), vgganalyze.analyze(f"timm:{name}")
    x = torch.rand(1, *module.pretrained_cfg["input_size"])
    assert (result.totals.params, result.totals.macs) == (
        count_params(module),
        count_macs(module, x),
    )


def test_preset_d_matches_torchvision_vgg16_per_layer():
    def list_layer_metrics(model):
        return [
            (
                row.kind,
                row.output_shape,
                row.params,
                row.macs,
                row.activation_bytes,
                row.receptive_field,
            )
            for row in vgganalyze.analyze(model).layers
            if row.window or row.kind == "linear"
        ]

    assert (
        list_layer_metrics("D") == list_layer_metrics("torchvision:vgg16")
        and len(list_layer_metrics("D")) == 21
    )


class SelfMutatingModule(nn.Module):
    """Mutates every kind of module state, in `forward` and in `train`."""

    def __init__(self, needs_values):
        super().__init__()
        self.conv, self.norm, self.drop = build_conv(), nn.BatchNorm2d(6), nn.Dropout()
        self.register_buffer("calls", torch.zeros(()))
        self.needs_values, self.seen, self.merged = needs_values, [], False

    def train(self, mode=True):
        if self.merged == mode:
            self.conv.weight.data += -1 if mode else 1
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        self.calls += 1
        self.conv.bias.data = self.conv.bias.data * 2
        self.cache = x.mul_(torch.rand(1) + random.random())
        self.seen.append(x.sum().item() if self.needs_values else 0)
        return self.drop(self.norm(self.conv(x)))


@pytest.mark.parametrize("needs_values", [False, True])
@pytest.mark.parametrize("train", [False, True])
def test_module_input_and_rng_state_are_unchanged(needs_values, train):
    module, x = SelfMutatingModule(needs_values), torch.ones(IMAGE)
    module.drop.eval()
    hook = module.conv.register_forward_hook(lambda *_: None)
    state, rng_states = (
        copy.deepcopy(module.state_dict()),
        (torch.get_rng_state(), random.getstate()),
    )
    attributes = set(vars(module))

    assert vgganalyze.memory(module, inputs=x, train=train).peak_bytes > 0
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    assert [submodule.training for submodule in module.modules()] == [True, True, True, False]
    assert (set(vars(module)), module.seen, module.merged) == (attributes, [], False)
    assert list(module.conv._forward_hooks) == [hook.id]
    assert not nn.modules.module._global_forward_hooks
    assert torch.equal(torch.get_rng_state(), rng_states[0]) and random.getstate() == rng_states[1]
    assert x.eq(1).all() and all(weight.grad is None for weight in module.parameters())


def test_hooks_installed_by_the_first_call_are_removed():
    """transformers installs such hooks to collect hidden states. Leaked hooks would run twice."""

    class Collector(nn.Sequential):
        is_hooked = False

        def forward(self, x):
            if not self.is_hooked:
                self[0].register_forward_hook(lambda _, __, y: torch.cat([y, y], 1))
                self[0].register_forward_pre_hook(lambda *_: None, with_kwargs=True)
                self.is_hooked = True
            return self[0](x)

    module = Collector(nn.Linear(2, 3))
    for _ in range(2):
        assert vgganalyze.analyze(module, inputs=(1, 2)).graph.outputs[0].shape == (1, 6)
    assert not module[0]._forward_pre_hooks and not module[0]._forward_pre_hooks_with_kwargs
    assert module(torch.ones(1, 2)).shape == (1, 6)


def test_lazy_layers_stay_lazy():
    module = nn.Sequential(nn.LazyConv2d(6, 3), nn.LazyBatchNorm2d())
    assert vgganalyze.analyze(module, inputs=IMAGE).totals.params == 6 * 4 * 9 + 6 + 12
    assert module[0].has_uninitialized_params()


def test_live_module_accepts_edits():
    with torch.device("meta"):
        module = models.vgg16()
    assert vgganalyze.analyze(module, edits="+gap").totals.params == 15_227_688
    with pytest.raises(InputError, match="`edits` takes"):
        vgganalyze.analyze(module, edits="gap, bn")


def test_dict_inputs_are_passed_as_keyword_arguments():
    module, x = nn.MultiheadAttention(8, 2), torch.ones(TOKENS)
    result = vgganalyze.analyze(module, inputs={"query": x, "key": x, "value": x})
    assert result.totals.macs == count_macs(module, x, x, x)


@pytest.fixture
def source_writer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write_source(source, name="net.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("from torch import nn\n" + textwrap.dedent(source))

    return write_source


def test_model_loads_from_a_file_or_module_with_arguments(source_writer, cli):
    source_writer("def unit(): return nn.Conv2d(3, 3, 1)", "my nets/parts.py")
    source = """
        from parts import unit
        def build(depth=1): return nn.Sequential(*[unit() for _ in range(depth)])
    """
    source_writer(source, "my nets/net.py")
    source_writer("model = nn.Conv2d(3, 5, 1)", "ready_made/nets.py")
    assert (
        cli("summary", "my nets/net.py:build", "--arg", "depth=4", "-f", "json").json["totals"][
            "params"
        ]
        == 48
    )
    assert cli("summary", "ready_made.nets:model", "-f", "json").json["totals"]["params"] == 20


def test_user_code_output_is_redirected_to_stderr(source_writer):
    source_writer("""
        import os
        print("importing")
        class Net(nn.Conv2d):
            def forward(self, x):
                os.write(1, b"from C")
                print("running", x.shape)
                return super().forward(x)
        def build(): return Net(3, 1, 1)
    """)
    command = [sys.executable, "-m", "vgganalyze", "summary", "net.py:build", "-f", "json"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert json.loads(process.stdout)["totals"]["params"] == 4
    assert all(word in process.stderr for word in ("importing", "from C", "running"))


@pytest.mark.parametrize(
    ("source", "fragments"),
    [
        ("def build():\n    return 1 / 0", ["ZeroDivisionError", "line 3", "return 1 / 0"]),
        ("def build(:", ["SyntaxError", "line 2"]),
        ("import sys\nsys.exit(0)", ["SystemExit", "line 3"]),
        ("def built(): pass", ["Did you mean built?"]),
        ("def build(): return 3", ["returns an object of type int"]),
        ("def build(depth): pass", ["depth", "--arg"]),
        ("def build(): return nn.Conv2d(1, 4, 3)", ["needs 1 input channels", "--input"]),
        ("class build(nn.Module):\n    def forward(self, x):\n        return x.no",
         ["line 4", "return x.no"]),
    ],
)  # fmt: skip
def test_user_code_error_reports_its_cause_and_location(source_writer, cli, source, fragments):
    source_writer(source)
    run = cli("summary", "net.py:build")
    assert (run.status, run.out) == (2, "")
    assert all(fragment in run.err for fragment in fragments), run.err


def test_checkpoint_as_model_is_never_unpickled(tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "opened").touch, ()

    torch.save(Payload(), path := tmp_path / "net.pth")
    with pytest.raises(InputError, match="checkpoint"):
        vgganalyze.analyze(str(path))
    assert not (tmp_path / "opened").exists()


def test_missing_torch_error_has_install_hint(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match="pip install torch"):
        vgganalyze.analyze("torchvision:resnet18")


def test_input_cast_of_a_norm_belongs_to_the_norm():
    class CastingNorm(nn.Module):
        def forward(self, x):
            y = x.double()
            return (y * y.pow(2).mean(-1, keepdim=True).rsqrt()).to(x.dtype)

    module = nn.Sequential(nn.Linear(8, 8), CastingNorm(), nn.Linear(8, 8))
    layers = vgganalyze.analyze(module, inputs=torch.zeros(1, 8)).layers
    cast_counts = {x.name: sum(node.op.label == "cast" for node in x.nodes) for x in layers}
    assert {name: count for name, count in cast_counts.items() if count} == {"1": 2}
