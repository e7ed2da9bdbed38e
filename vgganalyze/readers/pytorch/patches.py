"""Changes to PyTorch's behaviour while a model runs. Enter them under `isolate_process_state`."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from vgganalyze.isolation.patches import patch_in_thread
from vgganalyze.isolation.random_state import PRIVATE_TORCH_GENERATOR
from vgganalyze.readers.pytorch.tensors import COMPOSITE_KEY, NoDynamoDispatchMode, is_composite


def disable_attention_fast_path() -> AbstractContextManager[None]:
    """Disable the fast path that hides a whole transformer layer inside one operator."""
    return patch_in_thread(torch.backends.mha, get_fastpath_enabled=lambda: False)


def accept_flex_attention_gradients() -> AbstractContextManager[None]:
    """Skip the check that the CPU cannot train it, since the model is meant for a GPU."""
    module = sys.modules.get("torch.nn.attention.flex_attention")
    return patch_in_thread(module, _validate_device=lambda *_: None) if module else nullcontext()


def format_without_values(has_no_values: Callable[[Tensor], bool]) -> AbstractContextManager[None]:
    """Let code print a tensor that has no values."""
    format_tensor: Any = torch._tensor_str._str

    def format_any_tensor(x: Tensor, **kwargs: Any) -> Any:
        return (
            f"tensor(..., size={tuple(x.shape)})"
            if has_no_values(x)
            else format_tensor(x, **kwargs)
        )

    return patch_in_thread(torch._tensor_str, _str=format_any_tensor)


@contextmanager
def intercept_module_calls(
    copies: Mapping[int, Any], wrap_call: Callable[..., Any] | None = None
) -> Iterator[None]:
    """Run modules eagerly, and run the copy where code still calls an original in `copies`.

    `wrap_call(call, module, args, kwargs)` surrounds each module call.
    """
    call: Any = nn.Module._call_impl

    def call_copy(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        module = copies.get(id(module), module)
        return wrap_call(call, module, args, kwargs) if wrap_call else call(module, *args, **kwargs)

    may_be_compiled = "torch._dynamo" in sys.modules
    with (
        patch_in_thread(nn.Module, _call_impl=call_copy),
        torch.compiler.set_stance("force_eager") if may_be_compiled else nullcontext(),
    ):
        yield


def use_private_generator() -> AbstractContextManager[object]:
    """Make random CPU operators draw from the private generator, if `seed_random_state` set one."""
    return nullcontext() if PRIVATE_TORCH_GENERATOR.get() is None else _PrivateGeneratorMode()


class _PrivateGeneratorMode(NoDynamoDispatchMode):
    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in getattr(func, "tags", ()):
            return func(*args, **kwargs)
        if is_composite(func):
            with self:  # such as dropout: the operator that draws is inside it
                return func._op_dk(COMPOSITE_KEY, *args, **kwargs)
        if func is torch.ops.aten.native_dropout.default and args[2]:  # it takes no generator
            x, rate = args[:2]
            with self:
                mask = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - rate)
            return x * mask / (1 - rate or 1), mask
        device = kwargs.get("device") or getattr(args and args[0], "device", None)
        has_generator = any(isinstance(arg, torch.Generator) for arg in (*args, *kwargs.values()))
        packet = func.overloadpacket
        takes_generator = any("generator" in str(schema) for schema in packet._schemas.values())
        if has_generator or not takes_generator or (device and device.type != "cpu"):
            return func(*args, **kwargs)
        return packet(*args, **kwargs | {"generator": PRIVATE_TORCH_GENERATOR.get()})


def clone_tensor(tensor: Tensor, _memo: object) -> Tensor:
    """Replaces `__deepcopy__`, which copies a storage that a tensor without data does not have."""
    return tensor.detach().clone()


def clone_on_deepcopy() -> AbstractContextManager[None]:
    return patch_in_thread(Tensor, __deepcopy__=clone_tensor)
