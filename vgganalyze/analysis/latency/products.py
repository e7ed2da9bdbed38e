"""The workloads of convolutions, matrix products, attention and recurrent layers."""

from math import prod
from typing import NamedTuple

from vgganalyze.analysis.latency.layouts import Operand, Operands
from vgganalyze.analysis.latency.memory_kernels import describe_contiguous_copy, describe_sum
from vgganalyze.devices import Device
from vgganalyze.devices.kernel_rates import Workload
from vgganalyze.graph import ops
from vgganalyze.graph.core import Node
from vgganalyze.graph.dtypes import DTYPE_BITS, is_float
from vgganalyze.graph.ops.fused import Fused
from vgganalyze.graph.step import Kernel

_MAX_SKINNY_ROWS = 32  # one tile of rows, so the weight streams from memory once
_ALIGNMENT = 8  # elements of 16 bits, which the fast tensor core kernels load at once
_MAX_STEM_TAPS = 11 * 11  # a larger kernel on an image's few channels embeds patches
_CAUSAL_TILE_KEYS = 256  # a causal kernel skips only whole tiles above the diagonal
_CPU_SOFTMAX_MACS = 32  # the cost of a score's softmax, which a GPU overlaps with its products
# Unfused attention reads or writes each float32 score about nine times, and each operand six.
_UNFUSED_SCORE_BYTES, _UNFUSED_OPERAND_BYTES = 36, 24


class _MatrixProduct(NamedTuple):
    rows: int
    columns: int
    depth: int
    batch_size: int = 1

    def count_tiled_flops(self, tile: int) -> int:
        """A kernel computes whole tiles."""
        return 2 * self.batch_size * prod([_round_up(size, tile) for size in self[:3]])

    def describe(self, dtype: str, nbytes: int, weight_bytes: int, device: Device) -> Workload:
        if self.rows <= 1:
            return Workload("matvec", 2 * prod(self), nbytes, weight_bytes, dtype)
        kind, tile = "matmul" if self.batch_size == 1 else "batched_matmul", _get_tile(device)
        if self.rows <= _MAX_SKINNY_ROWS and weight_bytes > nbytes:
            kind, tile = "skinny_matmul", min(tile, _ALIGNMENT)
        elif not device.is_host and dtype in ("float32", "float64"):
            kind = "float32_matmul"
        elif not device.is_host and (self.columns % _ALIGNMENT or self.depth % _ALIGNMENT):
            kind = "unaligned_matmul"
        return Workload(kind, self.count_tiled_flops(tile), nbytes, weight_bytes, dtype)


def describe_product(
    kernel: Kernel, inputs: Operands, outputs: Operands, device: Device, is_derived_backward: bool
) -> list[Workload]:
    """The product comes first. A backward kernel repeats it once for each gradient."""
    is_backward = is_derived_backward or kernel.name.endswith("_backward")
    node, ranks = kernel.node, [len(x.shape) for x in inputs] + [0]
    if kernel.kind == "conv" and min(ranks[:2]) > 2:
        return _describe_convolution(kernel, inputs, outputs, device, is_backward)
    has_body = node and isinstance(node.op, Fused)
    if kernel.kind == "attention" and min(ranks[:3]) > 1 and not has_body:
        operands = inputs[1:] if kernel.name.endswith("_backward") else inputs
        return [_describe_attention(kernel, operands, device, is_backward)]
    if node and isinstance(node.op, ops.Recurrent) and kernel.kind == "recurrent":
        share = kernel.macs / node.macs
        workloads = _describe_recurrent(node, node.op, inputs[0].dtype, device)
        return [x._replace(launch_count=x.launch_count * share) for x in workloads]
    return _describe_linear(kernel, inputs, outputs[0], device, is_backward)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _get_tile(device: Device) -> int:
    return 4 if device.is_host else 32


def _describe_linear(
    kernel: Kernel, inputs: Operands, output: Operand, device: Device, is_backward: bool
) -> list[Workload]:
    """A weight-only quantized product reads its small weight, and computes in the input's dtype."""
    if "add" in kernel.name:  # ATen's addend comes first
        inputs = (*inputs[1:], *inputs[:1])
    x, weight, *bias = inputs if len(inputs) > 1 else (output, *inputs, output)[:2]
    dtype = x.dtype if is_float(x.dtype) or not is_float(weight.dtype) else weight.dtype
    numel, columns = max(output.numel, 1), max((*output.shape[-1:], 1))
    depth = max((*x.shape[-1:], 1)) if is_backward else -(-kernel.macs // numel)
    batch_size = max(prod(weight.shape[:-2]), 1)
    shape = _MatrixProduct(-(-numel // (columns * batch_size)), columns, depth, batch_size)
    # The second operand of a batched product is an activation, or else a cache that is read once.
    weight_bytes = weight.nbytes if batch_size == 1 or shape.rows <= 1 else 0
    nbytes = output.nbytes + sum([operand.nbytes for operand in inputs]) - weight_bytes
    product = shape.describe(dtype, nbytes, weight_bytes, device)
    if is_backward:
        count = kernel.macs / (numel * depth)
        return [product._replace(launch_count=count), *(describe_sum(output) for _ in bias[:1])]
    is_flattened = kernel.name == "linear" and len(x.shape) > 2
    return [product, *(describe_contiguous_copy(x) if is_flattened else ())]


def _describe_convolution(
    kernel: Kernel, inputs: Operands, outputs: Operands, device: Device, is_backward: bool
) -> list[Workload]:
    result, (x, weight, *bias) = outputs[0], inputs
    if kernel.name == "convolution_backward":
        (result, x, weight), bias = inputs[:3], [y for y in outputs if len(y.shape) == 1]
    is_channels_last = x.is_channels_last or weight.is_channels_last
    workloads = [] if is_channels_last else describe_contiguous_copy(x)
    op = kernel.node and kernel.node.op
    x, y = (result, x) if isinstance(op, ops.Conv) and op.transposed else (x, result)
    (filter_count, group_inputs), taps = weight.shape[:2], prod(weight.shape[2:])
    groups = max(x.shape[1 - len(weight.shape)] // group_inputs, 1)
    count, nbytes = kernel.macs / (y.numel * group_inputs * taps), x.nbytes + y.nbytes
    if group_inputs == 1 and groups > 1:
        kind = "tiled_depthwise" if _is_tiled_depthwise(x, weight, y, device) else "depthwise"
        kind = "channels_last_depthwise" if is_channels_last else kind
        product = Workload(kind, y.numel * taps, nbytes + weight.nbytes, launch_count=count)
    else:
        kind, tile = "pointwise_conv" if taps == 1 else "conv", _get_tile(device)
        if groups > 1:
            kind, tile = "grouped_conv", tile // 2
        elif group_inputs < _ALIGNMENT and taps > 1:
            kind, tile = "patch_conv" if taps > _MAX_STEM_TAPS else "narrow_conv", tile // 2
        depth = taps * _round_up(group_inputs, tile // 2)
        shape = _MatrixProduct(y.numel // filter_count, filter_count // groups, depth, groups)
        dtype = "tf32" if x.dtype == "float32" and not device.is_host else x.dtype
        product = Workload(kind, shape.count_tiled_flops(tile), nbytes, weight.nbytes, dtype, count)
    is_direct = kind == "pointwise_conv" or ("depthwise" in kind and not device.is_host)
    if not (is_direct or is_channels_last):  # cuDNN and oneDNN convert to and from their layouts
        numel, weight_bytes = x.numel + y.numel + weight.numel, 2 * weight.nbytes
        workloads.append(Workload("reorder", numel, 2 * nbytes, weight_bytes, "float32", count, 0))
    if bias and is_backward:
        workloads.append(describe_sum(result))
    elif bias and not device.is_host and kind != "depthwise":  # cuDNN leaves it to another kernel
        workloads.append(Workload("strided", result.numel, 2 * result.nbytes))
    return [product, *workloads]


def _is_tiled_depthwise(x: Operand, weight: Operand, y: Operand, device: Device) -> bool:
    """Whether cuDNN runs it, as `check_cudnn_depthwise_workload_with_filter` in ATen decides."""
    if device.is_host or x.dtype != "float16" or weight.shape[2:] not in ((1, 1), (3, 3), (5, 5)):
        return False
    channels, width, is_strided = weight.shape[0], x.shape[-1], 2 * y.numel <= x.numel
    is_large = channels >= 512 or (channels >= 256 and width >= 28)
    return channels >= 32 and width >= 7 and (is_large or not is_strided)


def _describe_attention(
    kernel: Kernel, inputs: Operands, device: Device, is_backward: bool
) -> Workload:
    (query, key, value, *others), op = inputs, kernel.node and kernel.node.op
    (*heads, query_count, head_size), (key_count, value_size) = query.shape, value.shape[-2:]
    masks = [x for x in others[:1] if x.shape[-1:] == (key_count,) and "flash" not in kernel.name]
    nbytes = query.nbytes * (head_size + value_size) // head_size + sum(x.nbytes for x in masks)
    key_bytes, dtype, widths = key.nbytes + value.nbytes, query.dtype, head_size + value_size
    score_count = prod(heads) * query_count * key_count
    is_fused = len(heads) in (1, 2)
    if not is_fused or dtype == "float64" or (device.is_host and head_size != value_size):
        numel = 2 * query.numel + key.numel + value.numel
        nbytes = _UNFUSED_SCORE_BYTES * score_count + _UNFUSED_OPERAND_BYTES * numel
        product = _MatrixProduct(query_count, key_count, widths, prod(heads))
        flops = product.count_tiled_flops(_get_tile(device))
        return Workload("unfused_attention", flops, nbytes, launch_count=1 + is_backward)
    count = 2.5 if is_backward else 1  # the backward pass computes the scores again
    if query_count == 1 and (device.is_host or dtype != "float32"):  # CUDA pads it in float32
        flops = 2 * score_count * widths
        return Workload("decode_attention", flops, nbytes, key_bytes, dtype, count)
    tile = 2 * _get_tile(device)  # loading queries and storing results costs one more tile of keys
    score_count = prod(heads) * _round_up(query_count, tile) * (_round_up(key_count, tile) + tile)
    is_causal = isinstance(op, ops.Attention) and op.masked and not masks
    if is_causal and query_count == key_count > _CAUSAL_TILE_KEYS:
        score_count = score_count * (key_count + _CAUSAL_TILE_KEYS) // (2 * key_count)
    widths = _round_up(head_size, 16) + _round_up(value_size, 16)
    work = 2 * score_count * (widths + _CPU_SOFTMAX_MACS * device.is_host)
    is_flash = device.is_host or not (masks or dtype == "float32" or head_size != value_size)
    if dtype == "float32" and not device.is_host:  # three TF32 products give float32's precision
        dtype, work = "tf32", 3 * work
    kind = "attention" if is_flash else "masked_attention"
    return Workload(kind, work, nbytes + key_bytes, 0, dtype, count)


def _describe_recurrent(
    node: Node, op: ops.Recurrent, dtype: str, device: Device
) -> list[Workload]:
    """A layer multiplies all its inputs at once, and its state at each time step."""
    shape, itemsize = node.in_shapes[0], max(DTYPE_BITS[dtype] // 8, 1)
    matrices = [x for x in node.in_shapes[1 + op.state_count :] if len(x) > 1]
    dtype = "tf32" if dtype == "float32" and device.uses_cudnn else dtype
    workloads = []
    for index, (*directions, columns, depth) in enumerate(matrices):
        is_state = index % 2 == 1
        step_count = shape[op.time_dim] if is_state and op.time_dim is not None else 1
        rows, count = prod(shape[:-1]) // step_count, step_count * prod(directions)
        nbytes = (rows * (columns + depth) + columns * depth) * itemsize
        product = _MatrixProduct(rows, columns, depth).describe(dtype, nbytes, 0, device)
        workloads.append(product._replace(launch_count=count, call_count=int(not is_state)))
        if is_state:
            gate_bytes = 3 * rows * columns * itemsize
            workloads.append(
                Workload("activation", rows * columns, gate_bytes, 0, "float32", count, 0)
            )
    return workloads
