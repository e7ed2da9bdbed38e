"""A step: the kernels of one inference call, generation or training step, and their storages."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NamedTuple

from vgganalyze.graph.core import Node
from vgganalyze.shapes import Shape

Phase = Literal["forward", "decode", "loss", "backward", "optimizer"]
Category = Literal["weights", "gradients", "optimizer", "temporaries", "cache"]


class TensorType(NamedTuple):
    shape: Shape
    dtype: str


intern_tensor_type = lru_cache(maxsize=2**12)(TensorType)  # quicker than the constructor


@dataclass(slots=True, eq=False)
class Storage:
    """One allocation. Autograd holds it during the kernels whose indices are in `saved_during`.

    `producer` is the model's node to which its bytes are attributed.
    """

    nbytes: int
    category: Category = "temporaries"
    producer: Node | None = None
    saved_during: range = range(0)


@dataclass(slots=True, eq=False)
class Kernel:
    """One operator call. `allocated` is live while it runs, and `freed` is released after it.

    `name` is an op's label or an ATen operator's name. `kind` is "conv", "linear", "attention" or
    "recurrent" for a product, in the forward or the backward pass, and otherwise empty. `node` is
    the model's node that it belongs to, if any. A recorded kernel has the `strides` of each input
    and then of each output.

    A generation holds only a few of its decode passes, between which costs are linear. A cost of
    the whole step is the sum of each kernel's cost times its `repeat_count`.
    """

    name: str
    kind: str
    phase: Phase
    node: Node | None
    inputs: tuple[TensorType, ...] = ()
    outputs: tuple[TensorType, ...] = ()
    macs: int = 0
    allocated: list[Storage] = field(default_factory=list)
    freed: list[Storage] = field(default_factory=list)
    repeat_count: float = 1
    strides: tuple[Shape, ...] = ()


@dataclass(slots=True, eq=False)
class Step:
    """`resident` storages outlive the step. `gradients` are in the order of their parameters.

    A step `is_recorded` if it comes from real autograd, and not from the ops' rules. `notes` state
    what is estimated in it. `cache_bytes` is the size of the KV cache's tensors at its end.
    """

    resident: list[Storage] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    gradients: list[Storage] = field(default_factory=list)
    is_recorded: bool = False
    is_real: bool = False  # it was recorded on tensors with data
    cache_bytes: int | None = None
    notes: list[str] = field(default_factory=list)

    def add_kernel(self, kernel: Kernel, workspace: Iterable[int] = ()) -> Kernel:
        """Append `kernel`, with tensors of the sizes in `workspace` that live only inside it."""
        for nbytes in workspace:
            if nbytes:
                kernel.allocated.append(storage := Storage(nbytes))
                kernel.freed.append(storage)
        self.kernels.append(kernel)
        return kernel
