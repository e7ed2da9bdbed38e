"""Whether a step fits a capacity, its maximum batch size, and the options that make it fit."""

from contextlib import suppress
from dataclasses import replace

from vgganalyze.analysis.batch_axis import is_sequence_first
from vgganalyze.analysis.layers import has_unknown_shapes
from vgganalyze.analysis.memory.allocation_trace import AllocationTrace, build_allocation_trace
from vgganalyze.analysis.memory.capacity import Capacity
from vgganalyze.analysis.memory.max_batch import BatchSearch, MaxBatchResult
from vgganalyze.analysis.memory.max_tokens import MaxTokensResult, find_max_tokens
from vgganalyze.analysis.memory.usage import Alternative, FitResult, MemoryUsage
from vgganalyze.api.loading import ModelLoader
from vgganalyze.api.steps import build_step, load_resized_step, load_step
from vgganalyze.config.options import Options
from vgganalyze.config.step import StepConfig
from vgganalyze.errors import InputError
from vgganalyze.graph.core import Graph
from vgganalyze.graph.dtypes import is_float
from vgganalyze.graph.step import Step
from vgganalyze.isolation.status import show_status
from vgganalyze.limits import MAX_TOKENS
from vgganalyze.shapes import resize_inputs


def evaluate_fit(
    loader: ModelLoader, options: Options, usage: MemoryUsage, capacity: Capacity, is_strict: bool
) -> FitResult:
    """If the search fails, raise `InputError` if `is_strict`, and otherwise add a note."""
    required_bytes = capacity.compute_required_bytes(usage.trace)
    fits: bool | None = required_bytes <= capacity.nbytes
    notes, batch_limit = [], None
    is_real = bool(usage.analysis.graph.warning) or usage.timeline.step.is_real
    options = replace(options, allows_real_run=is_real)
    try:
        batch_limit = _find_max_batch(loader, options, usage, capacity)
    except InputError as error:
        if is_strict:
            raise
        notes.append(f"The largest batch is unknown. {str(error).splitlines()[0]}")
    if batch_limit and batch_limit.is_approximate:
        notes.append(
            "The largest batch is approximate: it is extrapolated from small batches, between "
            "which the model's operators or tensor sizes change irregularly."
        )
    token_limit = None
    try:
        token_limit = _find_max_tokens(loader, options, usage, capacity)
    except InputError as error:
        notes.append(f"The longest input is unknown. {str(error).splitlines()[0]}")
    alternatives = [] if fits else _list_alternatives(loader, options, usage, capacity)
    if not fits and batch_limit and batch_limit.max_batch:
        sizes = batch_limit.peak_bytes, batch_limit.required_bytes
        alternatives.append(Alternative(f"--batch {batch_limit.max_batch}", *sizes, fits=True))
    if fits and has_unknown_shapes(usage.analysis.layers):
        fits = None
    return FitResult(capacity, required_bytes, fits, batch_limit, token_limit, alternatives, notes)


def _find_max_batch(
    loader: ModelLoader, options: Options, usage: MemoryUsage, capacity: Capacity
) -> MaxBatchResult:
    graph = usage.analysis.graph
    if has_unknown_shapes(usage.analysis.layers):
        raise InputError(
            f"--fit needs every shape, but {graph.title} has shapes that are only known at run "
            "time. Without --fit, its memory is a lower bound."
        )
    batch_axis = int(bool(options.inputs) and is_sequence_first(graph))
    shapes = (value.shape for value in graph.inputs if len(value.shape) > batch_axis)
    requested_batch = options.batch or next((shape[batch_axis] for shape in shapes), 1)
    # The reader may resize another axis than the first for a recurrent op.
    is_batch_known = options.batch or not (
        graph.traits.declares_batch_axis and any(x.op.kind == "recurrent" for x in graph.nodes)
    )

    def load_batch_step(batch: int) -> Step:
        if is_batch_known and batch == requested_batch:
            return usage.timeline.step
        if batch_axis:
            specs = [spec._replace(batch_axis=batch_axis) for spec in options.inputs]
            resized = replace(options, inputs=resize_inputs(specs, "batch", (batch,)))
        else:
            resized = replace(options, batch=batch)
        with show_status(f"Finding the largest batch: trying {batch:,}"):
            return load_resized_step(loader, resized, usage)

    search = BatchSearch(load_batch_step, usage.config, capacity, requested_batch)
    return search.find_max_batch(_may_run_for_real(graph, usage.timeline.step))


def _find_max_tokens(
    loader: ModelLoader, options: Options, usage: MemoryUsage, capacity: Capacity
) -> MaxTokensResult | None:
    """None unless the model takes named token ids, whose length can be changed."""
    graph, config = usage.analysis.graph, usage.config
    inputs = [value for value in graph.token_inputs if value.name.endswith("input_ids")]
    if not inputs or options.example is not None or graph.warning:
        return None
    requested, limit = inputs[0].shape[-1], graph.context_length or MAX_TOKENS
    if config.new_tokens and (len(inputs) == 1 or inputs[0].name.startswith("decoder")):
        limit = max(limit - config.new_tokens + 1, 1)

    def load_resized_trace(count: int) -> AllocationTrace:
        if count == requested:
            return usage.trace
        specs = resize_inputs(options.inputs, "token", (count,))
        resized = replace(options, tokens=count, inputs=specs)
        with show_status(f"Finding the longest input: trying {count:,} tokens"):
            return build_allocation_trace(load_resized_step(loader, resized, usage), config)

    return find_max_tokens(load_resized_trace, capacity, requested, limit)


def _may_run_for_real(graph: Graph, step: Step) -> bool:
    """Whether loading a large batch may allocate its tensors.

    A recorded step keeps only small integer inputs' values, and a generation never runs for real.
    """
    has_integer_inputs = not all(is_float(value.dtype) for value in graph.inputs)
    return (
        bool(graph.warning)
        or step.is_real
        or (bool(step.gradients) and step.is_recorded and has_integer_inputs)
    )


def _list_alternatives(
    loader: ModelLoader, options: Options, usage: MemoryUsage, capacity: Capacity
) -> list[Alternative]:
    """Try autocast and checkpointing, and both together if neither is enough.

    A language model also tries quantized weights.
    """
    config = usage.config
    alternatives: list[Alternative] = []

    def add_alternative(text: str, changed_config: StepConfig, weight_dtype: str = "") -> None:
        with suppress(InputError), show_status(f"Trying {text}"):  # the option may not apply
            if weight_dtype:
                step = load_step(loader, replace(options, weight_dtype=weight_dtype), config)[1]
            else:
                step = build_step(loader, options, changed_config, usage.analysis)
            trace = build_allocation_trace(step, changed_config)
            if trace != usage.trace:
                required_bytes = capacity.compute_required_bytes(trace)
                sizes = trace.compute_peak_bytes(), required_bytes
                alternatives.append(Alternative(text, *sizes, required_bytes <= capacity.nbytes))

    has_bfloat16 = not config.gpu or config.gpu.has_bfloat16
    amp_option, amp = ("--amp bf16", "bfloat16") if has_bfloat16 else ("--amp fp16", "float16")
    if not config.amp and any(value.dtype == "float32" for value in usage.analysis.graph.state):
        add_alternative(amp_option, config._replace(amp=amp))
    if config.train and not config.checkpointing:
        add_alternative("--checkpointing", config._replace(checkpointing=True))
    if len(alternatives) == 2 and not any(alternative.fits for alternative in alternatives):
        combined_config = config._replace(amp=amp, checkpointing=True)
        add_alternative(f"{amp_option} --checkpointing", combined_config)
    if usage.analysis.graph.token_inputs and (config.lora_rank or not config.train):
        stored_dtypes = set(usage.analysis.graph.weight_dtypes.values())
        for dtype in ("int4",) if stored_dtypes else ("int8", "int4"):
            add_alternative(f"--weight-dtype {dtype}", config, dtype)
    return alternatives
