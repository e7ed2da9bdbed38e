"""Monkeypatches that apply while a Keras model runs. Enter them under `isolate_process_state`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import torch
from keras.src.backend.torch.ops import nn as keras_nn
from keras.src.models import Functional
from torch import Tensor

from vgganalyze.isolation.patches import patch_in_thread
from vgganalyze.readers.keras.augmentation import patch_augmentation


@contextmanager
def patch_keras_for_tracing(allow_any_size: bool) -> Iterator[None]:
    """Run on the CPU, with deterministic image augmentation.

    With `allow_any_size`, models accept input sizes other than the ones they declare.
    """
    with ExitStack() as stack:
        stack.enter_context(keras.device("cpu"))
        stack.enter_context(patch_augmentation())
        # Keras would run a 1×1 convolution as a matrix product, which hides the kernel.
        stack.enter_context(patch_in_thread(keras_nn, _is_pointwise_kernel=lambda _: False))
        for cls in (keras.Model, Functional) if allow_any_size else ():
            stack.enter_context(patch_in_thread(cls, _assert_input_compatibility=lambda *_: None))
        yield


@contextmanager
def patch_keras_for_meta_tensors() -> Iterator[None]:
    """Let Keras run on meta tensors."""
    empty_like, arange = torch.empty_like, torch.arange
    direct_assign = keras.Variable._direct_assign

    def preserve_meta(x: Tensor, **kwargs: Any) -> Tensor:
        """Keras calls `empty_like` to replace each meta tensor with an uninitialized real one."""
        if x.is_meta and "device" in kwargs:
            return x.to(kwargs.get("dtype") or x.dtype)
        return empty_like(x, **kwargs)

    def create_range(*args: Any, device: Any = None, **kwargs: Any) -> Tensor:
        """Indices for a meta tensor keep their values, which its receptive field depends on."""
        return arange(*args, device="cpu", **kwargs)

    def assign_if_real(variable: Any, value: Tensor) -> None:
        if not value.is_meta:  # a meta value is a running statistic or state for the next call
            direct_assign(variable, value)

    with (
        patch_in_thread(torch, empty_like=preserve_meta, arange=create_range),
        patch_in_thread(keras.Variable, _direct_assign=assign_if_real),
    ):
        yield
