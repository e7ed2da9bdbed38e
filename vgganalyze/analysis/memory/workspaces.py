"""The scratch memory that cuDNN and cuBLAS take from the caching allocator during one kernel."""

from math import prod

from vgganalyze.devices.catalog import GpuSpec
from vgganalyze.graph.dtypes import DTYPE_BITS
from vgganalyze.graph.step import Kernel

# `parseChosenWorkspaceSize` in aten/src/ATen/cuda/CublasHandlePool.cpp
_CUBLAS_BYTES = 2 * 4096 * 1024 + 8 * 16 * 1024
_CUBLAS_BYTES_BY_ARCHITECTURE = {"Hopper": 32 * 2**20, "Blackwell": 32 * 2**20}


def estimate_workspace_bytes(kernel: Kernel, gpu: GpuSpec | None) -> int:
    if kernel.kind == "linear":
        return _CUBLAS_BYTES_BY_ARCHITECTURE.get(gpu.architecture if gpu else "", _CUBLAS_BYTES)
    return _estimate_convolution_bytes(kernel) if kernel.kind == "conv" else 0


def _estimate_convolution_bytes(kernel: Kernel) -> int:
    """Tensor cores take channels-last copies of the input, the weight and the output.

    A convolution with one input channel for each group does not run on them, and a pointwise one
    without a stride is a matrix product in either layout.
    """
    tensors = [tensor for tensor in kernel.inputs + kernel.outputs if len(tensor.shape) > 2][:3]
    weight_index = 2 if kernel.name == "convolution_backward" else 1  # after the output's gradient
    if len(tensors) < 3 or tensors[weight_index].shape[1] == 1:
        return 0
    weight, sizes = tensors[weight_index], [x.shape[2:] for x in tensors]
    del sizes[weight_index]
    if prod(weight.shape[2:]) == 1 and sizes[0] == sizes[1]:
        return 0
    return sum(prod(shape) * DTYPE_BITS[dtype] for shape, dtype in tensors) // 8
