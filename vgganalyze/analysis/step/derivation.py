"""Derivation of a step from the ops' rules: forward pass, loss and backward pass."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import compress

from vgganalyze.analysis.liveness import compute_lifetimes, count_constant_bytes
from vgganalyze.analysis.step.checkpointing import Segment, find_segments
from vgganalyze.analysis.step.passes import StepGraph, build_step_graph
from vgganalyze.config.step import StepConfig, make_nothing_to_train_error
from vgganalyze.errors import InputError
from vgganalyze.graph import ops
from vgganalyze.graph.core import GradFlags, Graph, Node, Value
from vgganalyze.graph.dtypes import is_differentiable
from vgganalyze.graph.ops.base import SavedTensors
from vgganalyze.graph.step import Kernel, Phase, Step, Storage, TensorType, intern_tensor_type


def derive_step(graph: Graph, config: StepConfig, frozen: Collection[Value] = ()) -> Step:
    """The step of `graph`, up to the end of its backward pass if it has one."""
    step_graph = build_step_graph(graph, config, frozen)
    deriver = _StepDeriver(step_graph, config)
    if config.train and not deriver.trained:
        raise make_nothing_to_train_error(bool(frozen))
    if config.checkpointing and not deriver.add_checkpoints(find_segments(graph, step_graph)):
        raise InputError(
            f"--checkpointing has nothing to recompute in {graph.title}: no block saves a tensor "
            "that it computes. Omit --checkpointing."
        )
    return deriver.run_step()


class _StepDeriver:
    """A storage is live while it is referenced, or saved for the backward pass."""

    def __init__(self, step: StepGraph, config: StepConfig) -> None:
        self.graph, self.origin, self.config = step.graph, step.origin, config
        self.needs_grad = _propagate_needs_grad(step) if config.train else set()
        self.reachable = _find_loss_dependencies(self.graph, self.needs_grad)
        self.trained = [value for value in self.graph.state if value in self.reachable]
        self.rules = {
            node: node.op.get_saved_tensors(node, self._get_grad_mask(node), config.device)
            for node in (self.graph.nodes if config.train else ())
            if not self.needs_grad.isdisjoint(node.outputs)
        }
        self.last_uses = {v: last for v, (_, last) in compute_lifetimes(self.graph).items()}
        self.step = Step([Storage(value.nbytes, "weights") for value in self.graph.state])
        self.step.resident.append(Storage(count_constant_bytes(self.graph)))
        self.storages: dict[Value, Storage] = {}
        self.ref_counts: dict[Storage, int] = defaultdict(int)
        self.save_counts: dict[Storage, int] = defaultdict(int)
        self.pending: list[Storage] = []  # allocated by the next kernel
        self.saved: dict[Node, list[Storage]] = {}
        self.released_early: dict[Node, list[Storage]] = {}  # before the node's backward kernel
        self.checkpointed: set[Node] = set()
        self.segment_by_holder: dict[Node, Segment] = {}  # the node that saves its inputs
        self.segment_by_trigger: dict[Node, Segment] = {}  # the first node to unpack a tensor

    def add_checkpoints(self, segments: Iterable[Segment]) -> bool:
        """Recompute `segments`, as `torch.utils.checkpoint` does with `use_reentrant=False`.

        Return whether any tensor will be computed twice.
        """
        nodes = self.graph.nodes
        for segment in segments:
            saving = [i for i in segment.indices if self._saves_tensors(nodes[i])]
            unpacking = [i for i in saving if not self.reachable.isdisjoint(nodes[i].outputs)]
            if not unpacking:
                continue
            for value in self.last_uses.keys() & segment.inputs:
                self.last_uses[value] = max(self.last_uses[value], segment.indices[-1])
            # Recomputation stops at the last saved tensor.
            segment = segment._replace(indices=range(segment.indices.start, saving[-1] + 1))
            self.checkpointed.update(nodes[i] for i in saving)
            self.segment_by_holder[nodes[unpacking[0]]] = segment
            self.segment_by_trigger[nodes[unpacking[-1]]] = segment
        recomputed = map(self._list_recomputed_nodes, self.segment_by_trigger.values())
        return any(node.output.base is None for nodes in recomputed for node in nodes)

    def run_step(self) -> Step:
        self._run_forward()
        if self.config.train:
            self._run_backward()
        elif self.graph.cache is not None:
            self.step.cache_bytes = sum(value.nbytes for value in self.graph.cache)
            for value in self.storages.keys() & {value.storage for value in self.graph.cache}:
                self.storages[value].category = "cache"
        if not self.step.kernels:
            self.step.add_kernel(Kernel("input", "", "forward", None))
        device = self.config.device
        notes = (n.op.describe_estimate(n, n in self.rules, device) for n in self.graph.nodes)
        self.step.notes += dict.fromkeys(filter(None, notes))
        return self.step

    def _get_grad_mask(self, node: Node) -> GradFlags:
        return [value in self.needs_grad for value in node.inputs]

    def _saves_tensors(self, node: Node) -> bool:
        rule = self.rules.get(node, SavedTensors())
        return bool(rule.input_indices) or rule.saves_results

    def _run_forward(self) -> None:
        for value in self.graph.inputs:
            self.storages[value] = storage = Storage(value.nbytes)
            self.ref_counts[storage] = 1
            self.step.resident.append(storage)
        freed_at = self._schedule_releases(self.graph.nodes)
        for index, node in enumerate(self.graph.nodes):
            is_checkpointed = node in self.checkpointed
            if segment := self.segment_by_holder.get(node):
                self._save_values(node, segment.inputs, self.storages)
            phase: Phase = "forward" if node in self.origin else "loss"
            self._run_node(node, phase, self.storages, is_saving=not is_checkpointed)
            self._release_values(freed_at.get(index, ()), self.storages)
        self._release_unused_tensors(self.graph.nodes)

    def _list_recomputed_nodes(self, segment: Segment) -> Sequence[Node]:
        """A node saves its inputs before it runs, so the last one may not have to run."""
        nodes = self.graph.nodes[segment.indices.start : segment.indices.stop]
        return nodes if self.rules[nodes[-1]].saves_results else nodes[:-1]

    def _recompute_segment(self, segment: Segment) -> None:
        nodes, last = self._list_recomputed_nodes(segment), self.graph.nodes[segment.indices[-1]]
        storages = {v: self.storages[v] for v in segment.inputs if v in self.storages}
        freed_at = self._schedule_releases(nodes)
        for index, node in enumerate(nodes, segment.indices.start):
            self._run_node(node, "backward", storages, is_saving=True)
            self._release_values(freed_at.pop(index, ()), storages)
        if len(nodes) < len(segment.indices):
            self._save_values(last, self._list_saved_values(last), storages)
        for values in freed_at.values():
            self._release_values(values, storages)
        self._release_unused_tensors([*nodes, last])

    def _schedule_releases(self, nodes: Iterable[Node]) -> dict[int, list[Value]]:
        """Map a node index to the storages of `nodes` whose last reference ends there."""
        freed_at: dict[int, list[Value]] = {}
        for node in nodes:
            for value in node.outputs:
                if value.base is None:
                    freed_at.setdefault(self.last_uses[value], []).append(value)
        return freed_at

    def _run_node(
        self, node: Node, phase: Phase, storages: dict[Value, Storage], is_saving: bool
    ) -> None:
        origin, rule = self.origin.get(node), self.rules.get(node)
        for value in node.outputs:
            if value.base is None:
                storages[value] = self._allocate_storage(value.nbytes)
                storages[value].producer = origin
        if rule and is_saving:
            workspace = rule.forward_workspace_bytes
            self._save_values(node, self._list_saved_values(node), storages)
            early_bytes = min(max(-rule.workspace_bytes, 0), rule.auxiliary_bytes)
            self.saved[node] += self._save_new_storage(rule.auxiliary_bytes - early_bytes, origin)
            self.released_early[node] = self._save_new_storage(early_bytes, origin)
        else:
            workspace = node.op.get_workspace_bytes(node, self.config.device)
        self._add_kernel(phase, node, node.macs, workspace)

    def _list_saved_values(self, node: Node) -> list[Value]:
        rule = self.rules[node]
        outputs = compress(node.outputs, (rule.saves_output, rule.saves_indices))
        return [*(node.inputs[index] for index in rule.input_indices), *outputs]

    def _save_values(
        self, node: Node, values: Iterable[Value], storages: Mapping[Value, Storage]
    ) -> None:
        saved = [storages[value.storage] for value in values if value.storage in storages]
        for storage in saved:
            self._save_storage(storage, self.origin.get(node))
        self.saved.setdefault(node, []).extend(saved)

    def _save_new_storage(self, nbytes: int, origin: Node | None) -> list[Storage]:
        if not nbytes:
            return []
        self.pending.append(storage := Storage(nbytes))
        self._save_storage(storage, origin)
        return [storage]

    def _release_values(self, values: Iterable[Value], storages: Mapping[Value, Storage]) -> None:
        self._release_storages([storages[value] for value in values], self.ref_counts)

    def _release_unused_tensors(self, nodes: Sequence[Node]) -> None:
        """Release what `nodes` saved for gradients that the loss does not depend on."""
        for node in nodes:
            if node in self.saved and self.reachable.isdisjoint(node.outputs):
                unused = self.saved.pop(node) + self.released_early.pop(node, [])
                self._release_storages(unused, self.save_counts)

    def _run_backward(self) -> None:
        grads = {value: self._allocate_storage(value.nbytes) for value in self.graph.outputs}
        parameter_grads: dict[Value, Storage] = {}
        splits = _find_splits(self.rules, self.reachable)
        for node, rule in reversed(self.rules.items()):
            if self.reachable.isdisjoint(node.outputs):
                continue
            if segment := self.segment_by_trigger.get(node):
                self._recompute_segment(segment)
            released = self.released_early.get(node, ())
            self._release_storages(released, self.save_counts)
            incoming = [grads.pop(value) for value in node.outputs if value in grads]
            workspace = rule.workspace_bytes
            if rule.late_workspace_bytes is not None:
                freed_bytes = sum(s.nbytes for s in incoming if self.ref_counts[s] == 1)
                workspace = max(workspace, rule.late_workspace_bytes - freed_bytes)
            workspace += sum(storage.nbytes for storage in released)
            grad_mask = self._get_grad_mask(node)
            if pieces := splits.get(node):
                # The last piece concatenates every gradient, with zeros for the unused pieces.
                grad_mask = [node is pieces[-1]]
                unused_bytes = node.inputs[0].nbytes - sum(x.output.nbytes for x in pieces)
                workspace = unused_bytes * grad_mask[0]
            outgoing = []
            for index, value in enumerate(node.inputs):
                is_first_use = value.role == "parameter" and value not in parameter_grads
                if grad_mask[index] and is_first_use:
                    parameter_grads[value] = self._allocate_storage(value.nbytes)
                    parameter_grads[value].category = "gradients"
                elif grad_mask[index] and node.op.is_gradient_shared(node, index):
                    self.ref_counts[incoming[0]] += 1
                    outgoing.append((value, incoming[0]))
                elif grad_mask[index]:
                    outgoing.append((value, self._allocate_storage(value.nbytes)))
            macs = node.op.count_backward_macs(node, grad_mask)
            self._add_kernel("backward", node, macs, max(workspace, 0))
            self._release_storages(incoming, self.ref_counts)
            self._release_storages(self.saved.get(node, ()), self.save_counts)
            for value, storage in outgoing:
                if value.role == "parameter":
                    self._release_storages([storage], self.ref_counts)
                elif value in grads:
                    grads[value] = self._add_gradients(grads[value], storage, value, node)
                else:
                    grads[value] = storage
        self.step.gradients = [parameter_grads[value] for value in self.trained]

    def _add_gradients(self, old: Storage, new: Storage, value: Value, node: Node) -> Storage:
        """Add two gradients of `value`, in place if either has no other reference."""
        for target, other in ((old, new), (new, old)):
            if self.ref_counts[target] == 1 and target.nbytes == value.nbytes:
                self._release_storages([other], self.ref_counts)
                return target
        total, types = self._allocate_storage(value.nbytes), _describe_values([value])
        kernel = Kernel("add", "", "backward", self.origin.get(node), types * 2, types)
        kernel.allocated, self.pending = self.pending, []
        self.step.add_kernel(kernel)
        self._release_storages([old, new], self.ref_counts)
        return total

    def _allocate_storage(self, nbytes: int) -> Storage:
        self.pending.append(storage := Storage(nbytes))
        self.ref_counts[storage] = 1
        return storage

    def _save_storage(self, storage: Storage, origin: Node | None) -> None:
        if not self.save_counts[storage]:
            storage.producer = storage.producer or origin
            storage.saved_during = range(len(self.step.kernels), 0)
        self.save_counts[storage] += 1

    def _release_storages(self, storages: Iterable[Storage], counts: dict[Storage, int]) -> None:
        """Decrement `counts`, and free each of `storages` that nothing holds any more."""
        for storage in storages:
            counts[storage] -= 1
            if self.save_counts[storage]:
                continue
            if counts is self.save_counts:
                storage.saved_during = range(storage.saved_during.start, len(self.step.kernels))
            if not self.ref_counts[storage]:
                self.step.kernels[-1].freed.append(storage)

    def _add_kernel(self, phase: Phase, node: Node, macs: int, workspace: int) -> None:
        """A backward kernel has the operands of its forward one."""
        op, operands = node.op, (_describe_values(node.inputs), _describe_values(node.outputs))
        kind = op.kind if op.is_product else ""
        kernel = Kernel(op.label, kind, phase, self.origin.get(node), *operands, macs, self.pending)
        self.step.add_kernel(kernel, [workspace])
        self.pending = []


def _describe_values(values: Iterable[Value]) -> tuple[TensorType, ...]:
    return tuple([intern_tensor_type(value.shape, value.dtype) for value in values])


def _find_splits(nodes: Iterable[Node], reachable: set[Value]) -> dict[Node, list[Node]]:
    """Map each piece of a split that gets a gradient to all such pieces, in execution order."""
    splits: dict[Node, list[Node]] = {}
    pieces: list[Node] = []
    for node in nodes:
        if isinstance(node.op, ops.SplitPiece):
            pieces = pieces if node.op.indices.start else []
            if node.output in reachable:
                pieces.append(node)
                splits[node] = pieces
    return splits


def _propagate_needs_grad(step: StepGraph) -> set[Value]:
    needs_grad = set(step.trainable)
    for node in step.graph.nodes:
        if not needs_grad.isdisjoint(node.inputs) and not isinstance(node.op, ops.Detach):
            any_dtype = isinstance(node.op, ops.Surrogate)
            needs_grad.update(v for v in node.outputs if any_dtype or is_differentiable(v.dtype))
    return needs_grad


def _find_loss_dependencies(graph: Graph, needs_grad: set[Value]) -> set[Value]:
    reached = needs_grad.intersection(graph.outputs)
    for node in reversed(graph.nodes):
        if not reached.isdisjoint(node.outputs):
            reached.update(value for value in node.inputs if value in needs_grad)
    return reached
