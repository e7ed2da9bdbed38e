"""The interface that every reader implements."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, ClassVar, NamedTuple

from vgganalyze.config.options import Options
from vgganalyze.config.quantization import Quantization
from vgganalyze.config.step import StepConfig
from vgganalyze.errors import InputError
from vgganalyze.graph.core import Graph, Value
from vgganalyze.graph.step import Step
from vgganalyze.isolation import PROCESS_LOCK
from vgganalyze.shapes import Shape


class ModelInstance(NamedTuple):
    """What the graph's runtime executes, and the input shapes that the model is made for."""

    model: Any
    default_shapes: tuple[Shape, ...] = ()


class ModelSource(ABC):
    """A model that is parsed, loaded or constructed once, and can be traced at any input."""

    takes_arguments: ClassVar[bool] = False

    def trace_graph(self, options: Options) -> Graph:
        """The graph at the input that `options` describe, without edits."""
        if options.args and not self.takes_arguments:
            raise InputError(
                f"--arg {next(iter(options.args))} is a keyword for code that builds a model "
                "(file.py:name, or a zoo's), and this model has no such code. Remove --arg."
            )
        with PROCESS_LOCK:  # a concurrent `check` changes the working directory
            return self._trace_graph(options)

    @abstractmethod
    def _trace_graph(self, options: Options) -> Graph: ...

    def check_input_size(self, options: Options) -> None:
        """Raise `InputError` if the model rejects the size of the input that `options` describe."""
        self.trace_graph(options)

    def find_quantization(self) -> Quantization | None:
        """The weight quantization that the model's config asks for."""
        return None

    def record_step(
        self, graph: Graph, options: Options, config: StepConfig, frozen: Collection[Value]
    ) -> Step | None:
        """The step of the unedited `graph`, if it can be recorded."""
        return None

    def instantiate_model(self, options: Options) -> ModelInstance:
        """The model with real weights. It is shared, so copy it before running it."""
        raise NotImplementedError("a declarative model is built from its graph")
