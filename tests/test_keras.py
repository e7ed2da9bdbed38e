"""Keras models, against Keras's own totals and shapes, PyTorch's counter and the presets."""

import os

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import vgganalyze
from vgganalyze.errors import InputError

os.environ["KERAS_BACKEND"] = "torch"
keras = pytest.importorskip("keras")
layers = keras.layers
pytestmark = pytest.mark.filterwarnings("ignore")

IMAGE, SEQUENCE, VOLUME = (20, 24, 4), (10, 8), (6, 8, 8, 2)


def _build_sequential(shape, *model_layers):
    return keras.Sequential([keras.Input(shape), *model_layers])


def _assert_matches_keras(model, inputs):
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        outputs = model(inputs, training=False)
    result = vgganalyze.analyze(model)
    assert result.totals.macs == counter.get_total_flops() // 2
    assert result.totals.params + result.totals.buffers == model.count_params()
    assert result.totals.trainable_params == sum(w.value.numel() for w in model.trainable_weights)
    assert [v.shape for v in result.graph.outputs] == [t.shape for t in keras.tree.flatten(outputs)]
    assert result.uncounted == result.graph.notes == () and not result.graph.warning
    return result


@pytest.mark.parametrize(
    ("shape", "build_layer", "kind", "field_size"),
    [
        (IMAGE, lambda: layers.Conv2D(6, (3, 2), 2, "same", groups=2), "conv", (3, 2)),
        (IMAGE, lambda: layers.Conv2D(6, 1, 2, activation="relu"), "conv", (1, 1)),
        (IMAGE, lambda: layers.Conv2D(6, 3, dilation_rate=2), "conv", (5, 5)),
        (IMAGE, lambda: layers.Conv2D(6, 3, data_format="channels_first"), "conv", (3, 3)),
        (IMAGE, lambda: layers.Conv2D(6, 3, activity_regularizer="l2"), "conv", (3, 3)),
        (IMAGE, lambda: layers.Conv2DTranspose(6, 4, 2, "same"), "conv", (2, 2)),
        (IMAGE, lambda: layers.DepthwiseConv2D(3, depth_multiplier=2), "conv", (3, 3)),
        (IMAGE, lambda: layers.SeparableConv2D(6, 3), "conv", (3, 3)),
        (IMAGE, lambda: layers.AveragePooling2D(3, 2, "same"), "pool", (3, 3)),
        (IMAGE, lambda: layers.GlobalMaxPooling2D(), "pool", None),
        (IMAGE, lambda: layers.UpSampling2D(interpolation="bilinear"), "resize", (2, 2)),
        (IMAGE, lambda: layers.BatchNormalization(), "norm", (1, 1)),
        (IMAGE, lambda: layers.LayerNormalization(), "norm", (1, 1)),
        (IMAGE, lambda: layers.PReLU(), "activation", (1, 1)),
        (SEQUENCE, lambda: layers.Conv1D(4, 3, padding="causal"), "conv", (3,)),
        (SEQUENCE, lambda: layers.TimeDistributed(layers.Dense(3)), "linear", None),
        (SEQUENCE, lambda: layers.Embedding(9, 3, mask_zero=True), "embedding", None),
        (VOLUME, lambda: layers.Conv3D(4, 3, padding="same"), "conv", (3, 3, 3)),
    ],
)
def test_each_keras_layer_maps_to_one_row(shape, build_layer, kind, field_size):
    model = _build_sequential(shape, layer := build_layer())
    (row,) = _assert_matches_keras(model, torch.rand(1, *shape)).layers
    assert (row.name, row.type, row.kind) == (layer.name, type(layer).__name__, kind)
    assert row.output_shape[1:] == layer.output.shape[1:]
    assert (row.receptive_field and row.receptive_field.size) == field_size


@pytest.mark.parametrize(
    ("build_layer", "gate_count"),
    [
        (lambda: layers.LSTM(4, return_sequences=True), 4),
        (lambda: layers.GRU(4), 3),
        (lambda: layers.SimpleRNN(4), 1),
        (lambda: layers.RNN(layers.LSTMCell(4)), 4),
        (lambda: layers.Bidirectional(layers.GRU(4, return_sequences=True)), 6),
    ],
)
def test_recurrent_layer_counts_scale_with_sequence_length(build_layer, gate_count):
    model = _build_sequential((None, 8), layers.Masking(), build_layer())
    result = vgganalyze.analyze(model, inputs="2x100000x8")
    assert result.totals.macs == 2 * 100_000 * gate_count * (8 + 4) * 4
    assert result.totals.params == model.count_params()
    assert result.graph.outputs[0].shape == model.compute_output_shape((2, 100_000, 8))
    with pytest.raises(InputError, match=r"dynamic dimensions \(\?×\?×8\)"):
        vgganalyze.analyze(model)


def test_rnn_states_are_not_counted_as_parameters():
    model = keras.Sequential([keras.Input((5, 3), batch_size=2), layers.LSTM(4, stateful=True)])
    totals = vgganalyze.analyze(model).totals
    assert (totals.params, totals.buffers, totals.macs) == (128, 0, 2 * 5 * 4 * (3 + 4) * 4)


def test_quantized_weights_are_counted_at_their_bit_width():
    model = _build_sequential((64,), layers.Dense(32, use_bias=False))
    model.quantize("int8")
    totals = vgganalyze.analyze(model).totals
    assert (totals.params, totals.buffers, totals.macs) == (2048, 32, 2048)
    assert totals.weight_bytes == 2048 + 4 * 32


class DirectCaller(layers.Layer):
    """Bypasses the forward hooks, and starts from a learned state."""

    def build(self, input_shape):
        self.gru = layers.GRU(5)
        self.gru.build((None, *input_shape[2:]))
        self.state = self.add_weight(shape=(3, 5))

    def call(self, x):
        return self.gru.call(x[0], initial_state=[self.state.value])


class DelayCell(layers.Layer):
    """The last step's product affects only the state."""

    state_size = 8

    def build(self, input_shape):
        self.kernel = self.add_weight(shape=(8, 8))

    def call(self, x, states):
        return x + states[0], [keras.ops.matmul(x, self.kernel)]


@pytest.mark.parametrize(
    ("build_layer", "macs_per_step"),
    [
        (lambda: layers.TimeDistributed(layers.LSTM(5)), 4 * 5 * 13),
        (lambda: layers.TimeDistributed(layers.Bidirectional(layers.GRU(5))), 6 * 5 * 13),
        (lambda: layers.TimeDistributed(keras.Sequential([layers.SimpleRNN(5)])), 5 * 13),
        (lambda: layers.TimeDistributed(layers.RNN(DelayCell())), 8 * 8),
        (DirectCaller, 3 * 5 * 13),
    ],
)
def test_wrapped_recurrent_layer_counts_every_step(build_layer, macs_per_step):
    model = _build_sequential((3, 7, 8), build_layer())
    assert vgganalyze.analyze(model).totals.macs == 3 * 7 * macs_per_step


def test_time_distributed_norm_costs_the_same_as_the_norm():
    model = _build_sequential(IMAGE, layers.TimeDistributed(layers.BatchNormalization()))
    assert vgganalyze.analyze(model).totals.other_ops == 2 * 20 * 24 * 4


@pytest.mark.parametrize(
    "policy", ["int4/-1", "int4/8", "ternary", "float8", "gptq/2/8", "gptq/4/8", "awq/4/8"]
)
def test_quantized_dense_has_logical_parameters_and_stored_bytes(policy):
    model = _build_sequential((3, 16), layers.Dense(7, dtype=f"{policy}_from_float32"))
    result = vgganalyze.analyze(model)
    assert [(row.params, row.macs) for row in result.layers] == [(16 * 7 + 7, 3 * 16 * 7)]
    assert result.totals.weight_bytes == sum(weight.value.nbytes for weight in model.weights)
    assert vgganalyze.verify(model).mismatches == ()


@pytest.mark.parametrize(("tie_weights", "table_count"), [(True, 1), (False, 2)])
def test_packed_embedding_tables_have_logical_parameters(tie_weights, table_count):
    tokens = keras.Input((3,), dtype="int32")
    table = layers.ReversibleEmbedding(20, 7, tie_weights=tie_weights)
    model = keras.Model(tokens, table(table(tokens), reverse=True))
    table.quantize("int4")
    result = vgganalyze.analyze(model)
    totals = result.totals
    assert result.layers[0].output_shape == (1, 3, 7)
    assert (totals.params, totals.macs) == (table_count * 20 * 7, 3 * 20 * 7)
    assert totals.weight_bytes == sum(weight.value.nbytes for weight in model.weights)


class OwnCrop(layers.RandomFlip):
    def transform_images(self, images, transformation, training=True):
        return images[:, :8, :8] if training else images


@pytest.mark.parametrize(
    "build_layer",
    [
        lambda: layers.RandomCrop(8, 8),
        lambda: layers.Pipeline([layers.RandomFlip(), layers.RandomCrop(8, 8)]),
        OwnCrop,
    ],
)
def test_training_step_sees_the_cropped_image(build_layer):
    def estimate_step(shape, *preprocessing):
        model = _build_sequential(shape, *preprocessing, layers.Conv2D(2, 3), layers.Conv2D(2, 3))
        return vgganalyze.memory(model, train=True, batch=4).to_dict()

    assert estimate_step(IMAGE, build_layer())["macs"] == estimate_step((8, 8, 4))["macs"]


def test_recurrent_cell_is_counted_once_per_time_step():
    (row,) = vgganalyze.analyze(
        _build_sequential(VOLUME, layers.ConvLSTM2D(3, 3, padding="same"))
    ).layers
    assert (row.output_shape, row.macs) == ((1, 8, 8, 3), 6 * 8 * 8 * 4 * 3 * 9 * (2 + 3))


def test_attention_with_multiple_inputs_and_outputs_matches_keras():
    text, extra = keras.Input(SEQUENCE, name="text"), keras.Input((5, 8), name="extra")
    x = layers.MultiHeadAttention(2, 4, name="mha")(text, extra)
    outputs = {"a": layers.Dense(2)(x), "b": layers.Attention()([x, text])}
    model = keras.Model({"text": text, "extra": extra}, outputs)
    inputs = {"text": torch.ones(1, *SEQUENCE), "extra": torch.ones(1, 5, 8)}
    result = _assert_matches_keras(model, inputs)
    assert result.layer("mha.attention").macs == 2 * 10 * 5 * 8
    arrays = {name: np.ones((3, *x.shape[1:]), "f4") for name, x in inputs.items()}
    assert vgganalyze.analyze(model, inputs=arrays).totals.macs == 3 * result.totals.macs


def test_nested_frozen_model_matches_keras():
    base = _build_sequential(IMAGE, layers.Conv2D(6, 3, name="inner"), layers.BatchNormalization())
    base.trainable = False
    model = _build_sequential(IMAGE, base, layers.GlobalAveragePooling2D(), layers.Dense(3))
    result = _assert_matches_keras(model, torch.rand(1, *IMAGE))
    assert (result.layer("inner").extras, result.totals.buffers) == (("batchnorm",), 12)
    assert f"12 in buffers = {model.count_params()}" in str(result)


class Net(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.conv, self.flat, self.dense = layers.Conv2D(4, 3), layers.Flatten(), layers.Dense(2)

    def call(self, x):
        return self.dense(self.flat(self.conv(x)))


def test_unbuilt_model_stays_unbuilt():
    model = Net()
    model.conv.trainable = False
    result = vgganalyze.analyze(model, size=5)
    assert [row.name for row in result.layers] == [model.conv.name, model.dense.name]
    assert (result.totals.params, result.totals.trainable_params) == (112 + 74, 74)
    assert not model.built and not model.weights


def test_replaced_layer_attribute_is_traced():
    model = Net()
    model.dense = layers.Dense(7)
    assert vgganalyze.analyze(model, size=5).graph.outputs[0].shape == (1, 7)


def test_data_dependent_model_is_traced_with_real_tensors():
    class DataDependentNet(Net):
        def call(self, x):
            return super().call(x if float(x.sum()) > 0 else -x)

    result = vgganalyze.analyze(DataDependentNet(), size=5)
    assert result.totals.macs == 9 * 108 + 72
    assert "run for real" in result.graph.warning


def test_training_estimate_allocates_no_tensors_and_preserves_variables():
    model_layers = [layers.RandomRotation(0.1), layers.Conv2D(8, 3), layers.BatchNormalization()]
    model = _build_sequential(
        IMAGE, *model_layers, layers.Dropout(0.5), layers.Flatten(), layers.Dense(2)
    )
    before = [variable.numpy().copy() for variable in model.variables]
    estimate = vgganalyze.memory(model, train=True, batch=10**7).to_dict()
    assert estimate["gradient_bytes"] == 4 * (model.count_params() - 16)
    assert estimate["saved_bytes"] > 10**7 * 18 * 22 * 8 * 4
    assert all(
        map(np.array_equal, before, (variable.numpy() for variable in model.variables), strict=True)
    )


@pytest.mark.parametrize("model_kind", ["sequential", "functional", "nested"])
def test_size_overrides_the_declared_input_shape(model_kind):
    model = _build_sequential(IMAGE, layers.Conv2D(4, 5), layers.GlobalAveragePooling2D())
    if model_kind != "sequential":
        model = keras.Model(model.inputs[0], model.outputs[0])
    if model_kind == "nested":
        model = _build_sequential(IMAGE, model)
    result = vgganalyze.analyze(model, size="30x40")
    assert result.layers[0].output_shape == (1, 26, 36, 4)
    assert "fixes its input at ?×20×24×4" in result.graph.notes[0]
    with pytest.raises(InputError, match="The minimum --size is 5"):
        vgganalyze.analyze(model, size=3)
    flatten_model = _build_sequential(IMAGE, layers.Flatten(), layers.Dense(2, name="top"))
    with pytest.raises(InputError, match=r"fails on an input of 1×30×30×4.*top"):
        vgganalyze.analyze(flatten_model, size=30)


@pytest.mark.parametrize(
    "name",
    [
        "MobileNetV2",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("VGG19", "ResNet50", "InceptionV3")),
        pytest.param("VGG16", marks=pytest.mark.slow),
    ],
)
def test_applications_match_keras_and_published_totals(reference, name):
    model = getattr(keras.applications, name)(weights=None)
    result = _assert_matches_keras(model, torch.rand(1, *model.input_shape[1:]))
    published = reference["keras_applications_params"]["params"][name]
    assert result.totals.params + result.totals.buffers == published
    for row in result.layers[:-1]:
        assert row.output_shape[1:] == model.get_layer(row.name).output.shape[1:]


@pytest.mark.parametrize("include_top", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_vgg16_matches_preset_d_per_layer(include_top):
    result = vgganalyze.analyze(keras.applications.VGG16(weights=None, include_top=include_top))
    preset = vgganalyze.analyze("D" if include_top else "D+features")
    for actual, expected in zip(result.layers, preset.layers, strict=True):
        batch, channels, *spatial_dims = expected.output_shape
        assert actual.output_shape == (batch, *spatial_dims, channels)
        for metric in (
            "kind",
            "params",
            "macs",
            "other_ops",
            "activation_bytes",
            "receptive_field",
        ):
            assert getattr(actual, metric) == getattr(expected, metric), (actual.name, metric)
    assert [block.name for block in result.blocks[:5]] == [f"block{n}" for n in range(1, 6)]


def _build_small_convnet():
    convs = [layers.Conv2D(6, 3, padding="same", name="first"), layers.BatchNormalization()]
    body = [*convs, layers.ReLU(), layers.MaxPooling2D(), layers.Conv2D(8, 1, activation="relu")]
    return _build_sequential((16, 16, 3), *body, layers.Flatten(), layers.Dense(10))


def test_channels_last_layout_is_preserved_across_commands():
    model = _build_small_convnet()
    layer_list = "input-3x16x16 conv3-6 bn maxpool conv1-8 FC-10"
    assert [pair.status for pair in vgganalyze.compare(model, layer_list).pairs] == ["same"] * 4
    text = " ".join(str(vgganalyze.explain(model, "first")).split())
    assert "reads 1×16×16×3 and gives 1×16×16×6" in text
    volume = vgganalyze.diagram(model, style="volume").svg
    assert ">16×16×6<" in volume
    assert "6×16×16" not in volume


@pytest.mark.parametrize("edits", ["", "+gap", "+features"])
def test_sequential_model_builds_in_pytorch(edits):
    model = _build_small_convnet()
    module = vgganalyze.build(model, edits=edits)
    totals = vgganalyze.analyze(model, edits=edits).totals
    with FlopCounterMode(display=False) as counter:
        module(torch.ones(1, 3, 16, 16))
    assert counter.get_total_flops() == 2 * totals.macs
    assert sum(weight.numel() for weight in module.parameters()) == totals.params
    assert vgganalyze.verify(model, edits=edits).mismatches == ()


@pytest.mark.parametrize(
    ("select", "field_size"),
    [
        (lambda x: x[:, 5], (3, 3)),
        (lambda x: x[:, 5, 6], (3, 3)),
        (lambda x: keras.ops.take(x, 5, axis=2), (3, 3)),
        (lambda x: layers.Conv2D(2, 3)(keras.ops.take(x, np.arange(0, 18, 2), axis=1)), (7, 5)),
        (
            lambda x: layers.Conv2D(2, 3)(
                keras.ops.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), "symmetric")
            ),
            (5, 5),
        ),
    ],
)
def test_field_along_an_indexed_axis_matches_the_gradient_support(select, field_size):
    inputs = keras.Input(IMAGE)
    model = keras.Model(inputs, layers.Dense(2)(select(layers.Conv2D(4, 3)(inputs))))
    field = vgganalyze.analyze(model).layers[-1].receptive_field
    assert (field.size, field.is_global, field.exact) == (field_size, False, True)
    checks = vgganalyze.verify(model).to_dict()["checks"]
    assert [x["measured"] for x in checks if x["figure"] == "field_size"][-1] == field_size
    assert all(check["status"] != "mismatch" for check in checks)


def test_only_a_keras_factory_builds_real_weights():
    built = []

    def build_module():
        built.append(torch.nn.Linear(128, 128))
        return built[-1]

    def build_keras_model():
        built.append(_build_sequential((128,), layers.Dense(128)))
        return built[-1]

    keras.backend.clear_session()
    vgganalyze.analyze(build_module, inputs=(1, 128))
    result = vgganalyze.analyze(build_keras_model)
    assert [next(model.parameters()).is_meta for model in built] == [True, False]
    assert [layer.name for layer in result.layers] == ["dense"]
