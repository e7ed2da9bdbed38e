"""The step of a model: recorded from real autograd where its reader can, and otherwise derived."""

from collections.abc import Collection
from dataclasses import replace

from vgganalyze.analysis.batch_axis import is_sequence_first
from vgganalyze.analysis.cached_analysis import Analysis
from vgganalyze.analysis.frozen_parameters import find_frozen_parameters
from vgganalyze.analysis.memory.usage import MemoryUsage
from vgganalyze.analysis.step.derivation import derive_step
from vgganalyze.analysis.step.irregular_kernels import has_irregular_kernels
from vgganalyze.analysis.step.optimizer import add_optimizer
from vgganalyze.analysis.step.weight_operands import narrow_weight_operands
from vgganalyze.api.loading import ModelLoader
from vgganalyze.config.options import Options
from vgganalyze.config.step import StepConfig
from vgganalyze.errors import InputError
from vgganalyze.graph.core import Graph, Value
from vgganalyze.graph.step import Step
from vgganalyze.isolation.status import show_status

_DERIVED_STEP_NOTE = (
    "This step is an estimate from each operator's rule, because autograd cannot record it. It "
    "leaves out any checkpointing or custom backward pass in the model's code."
)


def load_step(loader: ModelLoader, options: Options, config: StepConfig) -> tuple[Analysis, Step]:
    analysis = Analysis(loader.load_graph(_set_step_mode(options, config)))
    return analysis, build_step(loader, options, config, analysis)


def build_step(
    loader: ModelLoader, options: Options, config: StepConfig, analysis: Analysis
) -> Step:
    """`analysis` is of the model under `options`, in the mode of `config`."""
    frozen = find_frozen_parameters(analysis, config.freeze)
    step = _record_step(loader, options, config, analysis.graph, frozen)
    return _complete_step(step or derive_step(analysis.graph, config, frozen), analysis, config)


def load_resized_step(loader: ModelLoader, options: Options, usage: MemoryUsage) -> Step:
    """The step of `usage` at the input size in `options`, for its allocations alone.

    A graph only names the kernels of a recorded step, so that of `usage` serves at any size.
    """
    config, analysis, original = usage.config, usage.analysis, usage.timeline.step
    has_valid_batch = not (options.batch and is_sequence_first(analysis.graph))
    if original.is_recorded and not original.is_real and has_valid_batch:
        dataless = replace(options, allows_real_run=False)
        frozen = find_frozen_parameters(analysis, config.freeze)
        if step := _record_step(loader, dataless, config, analysis.graph, frozen):
            return _complete_step(step, analysis, config)
    return load_step(loader, options, config)[1]


def _set_step_mode(options: Options, config: StepConfig) -> Options:
    return replace(options, train=config.train, is_prefill=bool(config.new_tokens))


def _record_step(
    loader: ModelLoader,
    options: Options,
    config: StepConfig,
    graph: Graph,
    frozen: Collection[Value],
) -> Step | None:
    step = None
    if config.train and graph.weight_dtypes and not config.lora_rank:
        raise InputError(
            f"The weights of {graph.title} are quantized, so they cannot be trained. Add --lora "
            "RANK to train adapters, or --weight-dtype none to train unquantized weights."
        )
    is_needed = config.train or config.new_tokens or has_irregular_kernels(graph, config)
    if is_needed and not loader.edits and options.width in (None, 1):
        with show_status("Recording the step"):
            step = loader.source.record_step(graph, _set_step_mode(options, config), config, frozen)
    if config.new_tokens and not step:
        raise InputError(
            f"--new-tokens {config.new_tokens} needs a transformers model that generates text, "
            f"such as a class that ends in ForCausalLM. Omit it for {graph.title}."
        )
    return step


def _complete_step(step: Step, analysis: Analysis, config: StepConfig) -> Step:
    narrow_weight_operands(step, analysis)
    if config.train:
        add_optimizer(step, config)
        traits = analysis.graph.traits
        if traits.runtime == "pytorch" and not (step.is_recorded or traits.is_declarative):
            step.notes.append(_DERIVED_STEP_NOTE)
    return step
