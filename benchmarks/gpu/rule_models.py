"""Small models whose peak memory depends on one CUDA rule each."""

import torch
from torch import nn
from torch.nn import functional

WIDTH = 256
SEQUENCE_SHAPE = (8, 512, WIDTH)
OPERATOR_SHAPE = (8, 1, 64, 64)


class SequenceModel(nn.Module):
    """A linear layer, four blocks from `build_block`, and a mean over the sequence."""

    def __init__(self, build_block):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(WIDTH, WIDTH), *(build_block() for _ in range(4)))

    def forward(self, x):
        return self.layers(x).mean(1)


class Attention(nn.Module):
    """Self-attention. `mask_dtype` adds a full mask, and `split_heads=False` keeps rank 3."""

    def __init__(self, mask_dtype=None, key_heads=4, split_heads=True, **options):
        super().__init__()
        self.query = nn.Linear(WIDTH, WIDTH)
        self.key, self.value = (nn.Linear(WIDTH, 64 * key_heads) for _ in range(2))
        self.split_heads, self.options = split_heads, options
        batch, length, _ = SEQUENCE_SHAPE
        mask = mask_dtype and torch.ones(batch, 1, length, length, dtype=mask_dtype)
        self.register_buffer("mask", mask)

    def forward(self, x):
        tensors = [layer(x) for layer in (self.query, self.key, self.value)]
        options = self.options if self.training else self.options | {"dropout_p": 0.0}
        if not self.split_heads:
            return functional.scaled_dot_product_attention(*tensors, **options)
        tensors = [tensor.unflatten(2, (-1, 64)).transpose(1, 2) for tensor in tensors]
        output = functional.scaled_dot_product_attention(*tensors, self.mask, **options)
        return output.transpose(1, 2).flatten(2)


class Recurrent(nn.Module):
    def __init__(self, layer_class, **options):
        super().__init__()
        self.layer = layer_class(WIDTH, WIDTH, batch_first=True, **options)

    def forward(self, x):
        return self.layer(x)[0].mean(1)


class OperatorModel(nn.Module):
    """Applies `OPERATORS[name]` to a convolution's output, which is 16-bit under autocast."""

    def __init__(self, name):
        super().__init__()
        self.convolution, self.function = nn.Conv2d(1, 32, 1), OPERATORS[name]

    def forward(self, x):
        return self.function(self.convolution(x))


BLOCKS = {
    "dropout": lambda: nn.Dropout(0.1),
    "dropout_in_place": lambda: nn.Dropout(0.1, inplace=True),
    "attention": Attention,
    "attention_causal": lambda: Attention(is_causal=True),
    "attention_dropout": lambda: Attention(dropout_p=0.1),
    "attention_boolean_mask": lambda: Attention(torch.bool),
    "attention_float_mask": lambda: Attention(torch.float32),
    "attention_grouped": lambda: Attention(key_heads=2, enable_gqa=True),
    "attention_rank_3": lambda: Attention(split_heads=False),
    "rms_norm": lambda: nn.RMSNorm(WIDTH),
    "layer_norm": lambda: nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)),
    "group_norm": lambda: nn.Sequential(nn.GroupNorm(8, 512), nn.Linear(WIDTH, WIDTH)),
    "softmax": lambda: nn.Sequential(nn.Softmax(-1), nn.Linear(WIDTH, WIDTH)),
    "softplus": lambda: nn.Sequential(nn.Softplus(), nn.Linear(WIDTH, WIDTH)),
}
RECURRENT_LAYERS = {
    "rnn": lambda: Recurrent(nn.RNN),
    "gru": lambda: Recurrent(nn.GRU),
    "lstm": lambda: Recurrent(nn.LSTM),
    "lstm_2_layers": lambda: Recurrent(nn.LSTM, num_layers=2),
    "lstm_bidirectional": lambda: Recurrent(nn.LSTM, bidirectional=True),
}

_UNARY = """abs acos acosh asin asinh atan ceil cos cosh erf erfc erfinv exp exp2 expm1 floor log
log10 log1p log2 neg reciprocal round rsqrt sigmoid sign sin sinh sqrt square tan tanh"""
_ACTIVATIONS = """celu elu gelu glu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish
normalize relu relu6 selu silu softplus softsign tanhshrink"""
_ALONG_DIMENSION = "amax cumprod cumsum log_softmax logsumexp mean prod softmax std sum var"
_BINARY = "add atan2 cdist cosine_similarity div matmul maximum mul sub"
_LOSSES = "binary_cross_entropy_with_logits huber_loss kl_div l1_loss mse_loss smooth_l1_loss"
OPERATORS = {
    **{name: getattr(torch, name) for name in _UNARY.split()},
    **{name: getattr(functional, name) for name in _ACTIVATIONS.split()},
    **{name: lambda x, name=name: getattr(torch, name)(x, 1) for name in _ALONG_DIMENSION.split()},
    **{name: lambda x, name=name: getattr(torch, name)(x, x) for name in _BINARY.split()},
    **{
        name: lambda x, name=name: getattr(functional, name)(x, x, reduction="none")
        for name in _LOSSES.split()
    },
    "adaptive_avg_pool2d": lambda x: functional.adaptive_avg_pool2d(x, 32),
    "avg_pool2d": lambda x: functional.avg_pool2d(x, 2),
    "avg_pool3d": lambda x: functional.avg_pool3d(x, 2),
    "batch_norm": lambda x: functional.batch_norm(x, None, None, training=True),
    "cat": lambda x: torch.cat([x, x], 1),
    "clamp": lambda x: x.clamp(0, 1),
    "einsum": lambda x: torch.einsum("bcij,bcjk->bcik", x, x),
    "grid_sample": lambda x: functional.grid_sample(x, x[..., :2], align_corners=False),
    "group_norm": lambda x: functional.group_norm(x, 8),
    "instance_norm": functional.instance_norm,
    "interpolate_bicubic": lambda x: functional.interpolate(x, scale_factor=2, mode="bicubic"),
    "interpolate_bilinear": lambda x: functional.interpolate(x, scale_factor=2, mode="bilinear"),
    "interpolate_nearest": lambda x: functional.interpolate(x, scale_factor=2),
    "layer_norm": lambda x: functional.layer_norm(x, (64,)),
    "local_response_norm": lambda x: functional.local_response_norm(x, 5),
    "max_pool2d": lambda x: functional.max_pool2d(x, 2),
    "norm": lambda x: x.norm(dim=1),
    "pad_constant": lambda x: functional.pad(x, (1, 1, 1, 1)),
    "pad_reflect": lambda x: functional.pad(x, (1, 1, 1, 1), "reflect"),
    "pixel_shuffle": lambda x: functional.pixel_shuffle(x, 2),
    "pow": lambda x: x**3,
    "renorm": lambda x: torch.renorm(x, 2, 0, 1.0),
    "rms_norm": lambda x: functional.rms_norm(x, (64,)),
    "scaled_dot_product_attention": lambda x: functional.scaled_dot_product_attention(x, x, x),
    "softmin": lambda x: functional.softmin(x, 1),
    "vector_norm": lambda x: torch.linalg.vector_norm(x, dim=1),
}


def build_rule_model(source, name):
    """Return the model for the case `source:name`, and the shape of its input."""
    if source == "operator":
        return OperatorModel(name), OPERATOR_SHAPE
    if name == "mlp":  # The parameters dominate, so the peak is in the optimizer's step.
        return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(6))), (2, 1024)
    if name in RECURRENT_LAYERS:
        return RECURRENT_LAYERS[name](), SEQUENCE_SHAPE
    return SequenceModel(BLOCKS[name]), SEQUENCE_SHAPE
