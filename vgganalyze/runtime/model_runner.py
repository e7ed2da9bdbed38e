"""Runs a module on its inputs, with hooks on its submodule calls."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from vgganalyze.isolation import isolate_process_state
from vgganalyze.isolation.random_state import seed_random_state
from vgganalyze.isolation.streams import redirect_stdout_to_stderr
from vgganalyze.readers.pytorch.module_copy import list_named_modules
from vgganalyze.readers.pytorch.object_graph import list_output_tensors, map_tensors
from vgganalyze.readers.pytorch.patches import disable_attention_fast_path, use_private_generator
from vgganalyze.readers.pytorch.storage import is_packed_weight, unpack_weights
from vgganalyze.readers.pytorch.tensors import flatten_tensors


class ModuleCall(NamedTuple):
    """One call of the submodule at `path`. `call_index` counts that submodule's calls from 0."""

    path: str
    call_index: int = 0


@dataclass(frozen=True)
class ModelRunner:
    """A module and its inputs. `paths` maps each submodule's id to its scope name in the graph."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    paths: Mapping[int, str]
    parameters: Sequence[Tensor]
    buffers: Sequence[Tensor]

    @staticmethod
    def from_module(
        module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> ModelRunner:
        # A weight's parametrization belongs to its layer, so it gets no path.
        paths = {
            id(m): path for path, m in list_named_modules(module) if "parametrizations" not in path
        }
        return ModelRunner(module, args, kwargs, paths, [*module.parameters()], [*module.buffers()])

    def map_inputs(self, transform: Callable[[Tensor], Tensor]) -> ModelRunner:
        args, kwargs = map_tensors(transform, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def move_to(self, device: torch.device, dtype: torch.dtype | None = None) -> ModelRunner:
        """Move the inputs and, in place, the module but not its gradients. `dtype` casts floats."""

        def move_tensor(tensor: Tensor) -> Tensor:
            return tensor.to(device, dtype if tensor.is_floating_point() else None)

        for tensor in (*self.parameters, *self.buffers):
            if (moved := move_tensor(tensor)) is not tensor:
                tensor.data = moved.detach()
        return self.map_inputs(move_tensor)

    def clone_inputs(self) -> ModelRunner:
        """Return a runner with copies of the inputs, since a model may modify them in place."""
        return self.map_inputs(Tensor.clone)

    def run_forward(self) -> list[Tensor]:
        """Random control flow takes the seeded path that the analysis took."""
        with seed_random_state():
            return list_output_tensors(self.module(*self.args, **self.kwargs))

    @contextmanager
    def register_call_hooks(
        self,
        on_exit: Callable[[ModuleCall, list[Tensor]], None],
        on_enter: Callable[[ModuleCall], None] | None = None,
    ) -> Iterator[None]:
        """Report each call of one forward pass. The hooks are global, so no module is modified."""
        call_counts: Counter[str] = Counter()
        call_stack: list[ModuleCall] = []

        def enter_call(submodule: nn.Module, _: object) -> None:
            if (path := self.paths.get(id(submodule))) is not None:
                call_stack.append(ModuleCall(path, call_counts[path]))
                call_counts[path] += 1
                if on_enter:
                    on_enter(call_stack[-1])

        def exit_call(submodule: nn.Module, _: object, output: object) -> None:
            if id(submodule) in self.paths:
                on_exit(call_stack.pop(), list(map(_unwrap_batched, flatten_tensors(output))))

        with register_module_forward_pre_hook(enter_call), register_module_forward_hook(exit_call):
            yield


def list_packed_weights(module: nn.Module) -> list[Tensor]:
    """The weights that `module` itself keeps in a native `torch.ao` object."""
    attributes = vars(module)
    is_half = torch.float16 in (attributes.get("dtype"), attributes.get("weight_dtype"))
    packed_objects = filter(is_packed_weight, attributes.values())
    return [weight for packed in packed_objects for weight in unpack_weights(packed, is_half)]


def _unwrap_batched(tensor: Tensor) -> Tensor:
    """Return the full batch: under `torch.vmap`, a module's output has the shape of one sample."""
    functorch: Any = torch._C._functorch
    while functorch.is_batchedtensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
    return tensor


@contextmanager
def isolate_side_effects() -> Iterator[None]:
    """Preserve the caller's RNG state and stdout, and enable gradients in any grad mode."""
    with (
        isolate_process_state(),
        use_private_generator(),
        redirect_stdout_to_stderr(),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield


@contextmanager
def disable_fused_kernels() -> Iterator[None]:
    """Disable the fused attention and recurrent kernels, which hide their matrix products."""
    mkldnn: Any = torch.backends.mkldnn
    cudnn: Any = torch.backends.cudnn
    previous_flags = mkldnn.enabled, cudnn.enabled
    mkldnn.enabled = cudnn.enabled = False
    try:
        with disable_attention_fast_path(), sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        mkldnn.enabled, cudnn.enabled = previous_flags
