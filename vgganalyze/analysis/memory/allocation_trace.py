"""A step as the sequence of its requests for memory, without its kernels."""

from collections.abc import Collection, Sequence
from itertools import accumulate
from operator import neg
from typing import Literal, NamedTuple

from vgganalyze.analysis.memory.workspaces import estimate_workspace_bytes
from vgganalyze.config.step import StepConfig
from vgganalyze.graph.step import Step, Storage

# An "activation" is any temporary tensor outside the optimizer's update, the inputs included.
Role = Literal["activation", "workspace", "state", "other"]
_ROLE_BY_CATEGORY: dict[str, Role] = {
    "weights": "other",
    "gradients": "other",
    "optimizer": "state",
}


class AllocationTrace(NamedTuple):
    """Request `i` has `sizes[i]` bytes and `roles[i]`. Event `i` allocates it, and `~i` frees it.

    The first `resident_count` requests outlive the step. The optimizer's update starts at
    `events[optimizer_index]`.
    """

    sizes: list[int]
    roles: list[Role]
    events: list[int]
    resident_count: int
    optimizer_index: int

    @property
    def resident_bytes(self) -> int:
        return sum(self.sizes[: self.resident_count])

    def compute_peak_bytes(self, roles: Collection[Role] = ("activation", "state", "other")) -> int:
        """The most bytes that requests with `roles` hold at once. The default is all tensors."""
        sizes = [n if role in roles else 0 for n, role in zip(self.sizes, self.roles, strict=True)]
        deltas = map([*sizes, *map(neg, reversed(sizes))].__getitem__, self.events)
        return max(accumulate(deltas, initial=sum(sizes[: self.resident_count])))

    def has_same_events(self, other: AllocationTrace) -> bool:
        return self[1:] == other[1:]

    def list_startup_events(self) -> list[int]:
        """The events of a process's first two steps. The first creates the optimizer's state."""
        resident = range(self.resident_count)
        return [
            *(index for index in resident if self.roles[index] != "state"),
            *self.events[: self.optimizer_index],
            *(index for index in resident if self.roles[index] == "state"),
            *self.events[self.optimizer_index :],
            *self.events,
        ]


def build_allocation_trace(step: Step, config: StepConfig) -> AllocationTrace:
    sizes: list[int] = []
    roles: list[Role] = []
    live: dict[Storage, int] = {}
    events: list[int] = []

    def add_requests(storages: Sequence[Storage], temporary_role: Role) -> None:
        for storage in storages:
            live[storage] = index = len(sizes)
            events.append(index)
            sizes.append(storage.nbytes)
            roles.append(_ROLE_BY_CATEGORY.get(storage.category, temporary_role))

    add_requests(step.resident, "activation")
    resident_count, optimizer_index = len(sizes), 0
    events.clear()
    for kernel in step.kernels:
        is_update = kernel.phase == "optimizer"
        add_requests(kernel.allocated, "other" if is_update else "activation")
        if not config.device.is_host and (nbytes := estimate_workspace_bytes(kernel, config.gpu)):
            add_requests([workspace := Storage(nbytes)], "workspace")
            events.append(~live.pop(workspace))
        if kernel.freed:
            events += sorted([~live.pop(storage) for storage in kernel.freed])  # a canonical order
        optimizer_index = optimizer_index if is_update else len(events)
    events += [~index for index in live.values() if index >= resident_count]  # the results
    return AllocationTrace(sizes, roles, events, resident_count, optimizer_index)
