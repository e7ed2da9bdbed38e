"""Keras files and live Keras models. Importing this module imports neither Keras nor torch."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

from vgganalyze.config.options import Options
from vgganalyze.errors import require_packages
from vgganalyze.graph.core import Graph
from vgganalyze.isolation import isolate_process_state
from vgganalyze.isolation.patches import patch_in_thread
from vgganalyze.readers.declared_inputs import reject_classes_option
from vgganalyze.readers.keras.file import load_model
from vgganalyze.readers.keras.subprocess_reader import run_in_subprocess, trace_in_subprocess
from vgganalyze.readers.source import ModelInstance, ModelSource


class KerasFileSource(ModelSource):
    """A .keras or .h5 file."""

    def __init__(self, path: Path) -> None:
        require_packages(f"Reading {path.name}", "keras", "keras", "torch")
        self._path = path

    @cached_property
    def _model(self) -> Any:
        return load_model(self._path)

    def _trace_graph(self, options: Options) -> Graph:
        reject_classes_option(options, self._path.name)
        if get_backend() != "torch":
            return run_in_subprocess(self.trace_graph, options)
        with isolate_process_state():
            model = self._model
            from vgganalyze.readers.keras.trace import trace_model

            return trace_model(model, options, name=self._path.name, title=self._path.stem)

    def instantiate_model(self, options: Options) -> ModelInstance:
        return ModelInstance(self._model)


def trace_keras_model(model: Any, options: Options, name: str) -> Graph:
    """Trace a live Keras model or layer."""
    require_packages("Reading a Keras model", "keras", "torch")
    if (backend := get_backend()) != "torch":
        return trace_in_subprocess(model, backend, options, name)
    from vgganalyze.readers.keras.trace import trace_model

    return trace_model(model, options, name=name, title=model.name)


def is_keras_model(candidate: object) -> bool:
    keras = sys.modules.get("keras")
    return bool(keras and isinstance(candidate, keras.Layer))


def watch_keras_layers(callback: Callable[[], None]) -> AbstractContextManager[None]:
    """Call `callback` before each Keras layer is initialized. Keras must have been imported."""
    layer_class = sys.modules["keras"].Layer
    initialize = layer_class.__init__

    def initialize_layer(*args: Any, **kwargs: Any) -> None:
        callback()
        initialize(*args, **kwargs)

    return patch_in_thread(layer_class, __init__=initialize_layer)


def get_backend() -> str:
    """Return Keras's backend, which is fixed at import, or "torch" if Keras is not imported yet."""
    keras = sys.modules.get("keras")
    return str(keras.backend.backend()) if keras else "torch"
