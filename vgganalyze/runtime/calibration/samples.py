"""The operator calls that `calibrate` times: seeded random shapes, typical of real networks."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from random import Random
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from vgganalyze.graph import ops
from vgganalyze.graph.window import make_window
from vgganalyze.shapes import Shape

_STAGE_CHANNELS = {
    112: (16, 32, 64, 96),
    56: (24, 64, 96, 128, 144, 256),
    28: (40, 128, 192, 240, 256, 512),
    14: (80, 256, 384, 480, 512, 1024),
    7: (160, 512, 768, 960, 2048),
}
_TOKEN_SHAPES = ((3136, 96), (784, 192), (196, 384), (197, 768), (50, 768), (128, 1024), (512, 512))
_STEMS = ((3, 1, 64), (3, 2, 32), (3, 2, 16), (7, 2, 64), (4, 4, 96), (11, 4, 64))
_MIN_GPU_BATCH_SIZE = 32  # above each batch size of a CPU calibration
_PATCH_EMBEDDINGS = ((16, 16, 384), (16, 16, 768), (32, 32, 768))


class OperatorSample(NamedTuple):
    """`function` computes `op` from activations of `shapes`, and then weights of `weight_shapes`.

    With `is_channels_last`, the first activation has that layout. The backward pass is timed
    only if `is_trained`.
    """

    op: ops.Op
    function: Callable[..., Any]
    shapes: tuple[Shape, ...]
    weight_shapes: tuple[Shape, ...] = ()
    is_channels_last: bool = False
    is_trained: bool = True


def generate_samples(random: Random, batch_size: int) -> Iterator[OperatorSample]:
    """Yield at least one sample of each kind of kernel."""
    yield from _generate_convolutions(random, batch_size)
    yield from _generate_matrix_products(random, batch_size)
    yield from _generate_memory_kernels(random, batch_size)


def _draw_image(random: Random, batch_size: int) -> Shape:
    side = random.choice((112, 56, 56, 28, 28, 14, 14, 14, 7, 7))
    return batch_size, random.choice(_STAGE_CHANNELS[side]), side, side


def _make_convolution(
    shape: Shape, filter_count: int, size: int, stride: int = 1, groups: int = 1,
    is_channels_last: bool = False,
) -> OperatorSample:  # fmt: skip
    padding = 0 if size == stride else size // 2
    op = ops.Conv(make_window((size, size), (stride,), (padding,)), groups)
    function = partial(functional.conv2d, stride=stride, padding=padding, groups=groups)
    weight = (filter_count, shape[1] // groups, size, size)
    return OperatorSample(op, function, (shape,), (weight,), is_channels_last)


def _generate_convolutions(random: Random, batch_size: int) -> Iterator[OperatorSample]:
    for size in (1, 1, 1, 1, 3, 3, 3, 3):
        shape, stride = _draw_image(random, batch_size), random.choice((1, 1, 1, 1, 2))
        filter_count = random.choice(_STAGE_CHANNELS[shape[2]])
        yield _make_convolution(shape, filter_count, size, stride if size > 1 else 1)
    yield _make_convolution((batch_size, shape[1], 1, 1), shape[1] // 4, 1)
    for is_channels_last in (False, False, False, True):
        shape, size = _draw_image(random, batch_size), random.choice((3, 3, 5, 7))
        stride = random.choice((1, 1, 1, 2))
        yield _make_convolution(shape, shape[1], size, stride, shape[1], is_channels_last)
    _, channels, *sides = _draw_image(random, batch_size)
    channels, group_size = -(-channels // 64) * 64, random.choice((4, 8, 16, 16, 32))
    yield _make_convolution((batch_size, channels, *sides), channels, 3, 1, channels // group_size)
    for size, stride, filter_count in map(random.choice, (_STEMS, _PATCH_EMBEDDINGS)):
        yield _make_convolution((batch_size, 3, 224, 224), filter_count, size, stride)


def _generate_matrix_products(random: Random, batch_size: int) -> Iterator[OperatorSample]:
    def make_linear(rows: int, depth: int, columns: int) -> OperatorSample:
        weights = (columns, depth), (columns,)
        return OperatorSample(ops.Linear(), functional.linear, ((rows, depth),), weights)

    for inputs, outputs in ((1, 1), (1, 4), (4, 1)):
        token_count, width = random.choice(_TOKEN_SHAPES)
        yield make_linear(batch_size * token_count, inputs * width, outputs * width)
    for rows in (1, random.choice((2, 8, 16, 32))):
        yield make_linear(rows, random.choice((512, 2048, 4096, 9216)), random.choice((1000, 4096)))
    head_count, head_size = batch_size * random.choice((4, 12)), random.choice((32, 64, 64, 128))
    for length in (random.choice((49, 197)), random.choice((64, 256))):
        shapes = (head_count, length, head_size), (head_count, head_size, length)
        yield OperatorSample(ops.MatMul(), torch.matmul, shapes)
    attend, length = functional.scaled_dot_product_attention, random.choice((50, 197, 512, 1024))
    keys = (1, head_count, length, head_size)
    yield OperatorSample(ops.Attention(), attend, (keys,) * 3)
    shapes_with_mask = (keys, keys, keys, (1, 1, length, length))
    yield OperatorSample(ops.Attention(), attend, shapes_with_mask, is_trained=False)
    yield OperatorSample(ops.Attention(), attend, ((1, 1, head_count, 197, head_size),) * 3)
    yield OperatorSample(ops.Attention(), attend, ((1, head_count, 1, head_size),), (keys, keys))
    if batch_size >= _MIN_GPU_BATCH_SIZE:  # a language model's products, which saturate a GPU
        for depth, columns in ((4096, 4096), (1024, 4096), (3072, 768)):
            yield make_linear(64 * batch_size, depth, columns)
        for rows in (1, batch_size // 4):
            yield make_linear(rows, 4096, 14336)._replace(is_trained=False)
        keys, query = (batch_size // 32, 32, 2048, 128), (batch_size // 32, 32, 1, 128)
        yield OperatorSample(ops.Attention(), attend, (query,), (keys, keys), is_trained=False)
        yield OperatorSample(ops.Attention(), attend, ((1, *keys[1:]),) * 3)


def _generate_memory_kernels(random: Random, batch_size: int) -> Iterator[OperatorSample]:
    def make_sample(op: ops.Op, function: Callable[..., Any], count: int = 1) -> OperatorSample:
        return OperatorSample(op, function, (_draw_image(random, batch_size),) * count)

    for name in ("gelu", "silu", "relu"):
        yield make_sample(ops.Elementwise(name), getattr(functional, name))
    yield make_sample(ops.Elementwise("add"), torch.add, 2)
    yield make_sample(ops.Elementwise("cast"), _convert_precision)
    yield make_sample(ops.Elementwise("copy"), torch.Tensor.contiguous)._replace(
        is_channels_last=True
    )
    yield make_sample(ops.Dropout(), functional.dropout)
    yield make_sample(ops.Concat(1), lambda *tensors: torch.cat(tensors, 1), 2)
    yield make_sample(ops.Roll(2, 3), partial(torch.roll, shifts=3, dims=2))
    yield make_sample(ops.Reduce("mean", (2, 3)), partial(torch.mean, dim=(2, 3)))
    yield make_sample(ops.Norm("group", (1, 2, 3)), partial(functional.group_norm, num_groups=8))
    yield make_sample(
        ops.Resize((), "linear"), partial(functional.interpolate, size=28, mode="bilinear")
    )
    yield make_sample(ops.Reshape(()), partial(torch.flatten, start_dim=2))
    for op in (
        ops.Pool(mode, make_window((random.choice((2, 3)),) * 2)) for mode in ("max", "avg")
    ):
        pool = getattr(functional, f"{op.mode}_pool2d")
        yield make_sample(op, partial(pool, kernel_size=op.window[0].kernel, stride=2))
    yield OperatorSample(ops.Elementwise("relu"), torch.relu, ((10, 2**20),))  # beyond most caches
    shape = _draw_image(random, batch_size)
    yield OperatorSample(ops.Elementwise("mul"), torch.mul, (shape, (*shape[:2], 1, 1)))
    for shape in (_draw_image(random, batch_size) for _ in range(2)):
        weights = (shape[1:2],) * 4
        yield OperatorSample(
            ops.Norm("batch"), functional.batch_norm, (shape,), weights, is_trained=False
        )
    yield OperatorSample(ops.Norm("batch", (0, 2, 3)), _apply_batch_norm, (shape,), weights[:2])
    token_count, width = random.choice(_TOKEN_SHAPES)
    shape = (batch_size, token_count, width)
    yield OperatorSample(ops.Norm("layer", (2,)), _apply_layer_norm, (shape,), ((width,),) * 2)
    shape = (prod(shape) // 256, random.choice((49, 197, 512)))
    yield OperatorSample(ops.Softmax(1), partial(torch.softmax, dim=1), (shape,))


def _convert_precision(x: torch.Tensor) -> torch.Tensor:
    return x.bfloat16() if x.dtype == torch.float32 else x.float()


def _apply_batch_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return functional.batch_norm(x, None, None, weight, bias, training=True)


def _apply_layer_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias)
