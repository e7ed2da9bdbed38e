"""Models that Python code constructs. Each is constructed once, and traced by its framework."""

import inspect
import sys
from abc import abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from vgganalyze.config.options import Options
from vgganalyze.config.step import StepConfig
from vgganalyze.errors import InputError, require_packages
from vgganalyze.graph.core import Graph, Value
from vgganalyze.graph.step import Step
from vgganalyze.isolation import LIBRARIES, isolate_process_state
from vgganalyze.isolation.random_state import seed_random_state
from vgganalyze.isolation.streams import redirect_stdout_to_stderr
from vgganalyze.readers.host_memory import check_available_memory
from vgganalyze.readers.keras.imports import redirect_tensorflow_imports, select_torch_backend
from vgganalyze.readers.keras.source import is_keras_model, trace_keras_model, watch_keras_layers
from vgganalyze.readers.python.graph_cache import load_cached_graph
from vgganalyze.readers.python.user_module import UserModule
from vgganalyze.readers.source import ModelInstance, ModelSource
from vgganalyze.readers.user_errors import wrap_user_errors
from vgganalyze.shapes import Shape

_TRAINABLE_DTYPES = (None, "bfloat16", "float16", "float32", "float64")


class ModelFactory(NamedTuple):
    """`target` is a model, or builds one. Factories with an equal `key` build equal models."""

    target: Any
    key: Hashable = None
    default_shapes: tuple[Shape, ...] = ()


class PythonSource(ModelSource):
    takes_arguments = True

    def __init__(self, name: str) -> None:
        self._name, self._title = name, name.rpartition(":")[2]
        self._notes: list[str] = []
        self._meta_models: dict[Hashable, Any] = {}
        self._real_models: dict[Hashable, Any] = {}

    @abstractmethod
    def _find_factory(self, options: Options) -> ModelFactory: ...

    def _enter_environment(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _trace_graph(self, options: Options) -> Graph:
        with isolate_process_state(), self._enter_environment():
            factory = self._find_factory(options)
            model = self._get_model(factory)
            if is_keras_model(model):
                graph = trace_keras_model(model, options, self._name)
            else:
                from vgganalyze.readers.pytorch.trace import ModuleTrace

                metadata = {"name": self._name, "title": self._title}
                is_constructed = not _is_model(factory.target)
                trace = ModuleTrace(options, factory.default_shapes, is_constructed, metadata)
                graph = trace.trace_module(model, partial(self._get_real_model, factory))
        return replace(graph, notes=(*self._notes, *graph.notes))

    def record_step(
        self, graph: Graph, options: Options, config: StepConfig, frozen: Collection[Value]
    ) -> Step | None:
        if graph.traits.runtime != "pytorch" or options.dtype not in _TRAINABLE_DTYPES:
            return None
        if config.new_tokens and "transformers" not in sys.modules:
            return None
        from vgganalyze.readers.pytorch.step.recording import StepRecording

        with isolate_process_state(), self._enter_environment():
            factory = self._find_factory(options)
            settings = graph, options, config, frozen, factory.default_shapes
            if config.new_tokens:
                from vgganalyze.readers.pytorch.step.generation import GenerationRecording

                return GenerationRecording(*settings).record_generation(self._get_model(factory))
            return StepRecording(*settings).record_module(
                self._get_model(factory), partial(self._get_real_model, factory)
            )

    def instantiate_model(self, options: Options) -> ModelInstance:
        with isolate_process_state(), self._enter_environment():
            factory = self._find_factory(options)
            return ModelInstance(self._get_real_model(factory), factory.default_shapes)

    def _get_model(self, factory: ModelFactory) -> Any:
        model = self._get_meta_model(factory)
        return self._get_real_model(factory) if model is None else model

    def _get_meta_model(self, factory: ModelFactory) -> Any:
        """A PyTorch module without weights, or None if the factory cannot build one."""
        if factory.key not in self._meta_models:
            model = None
            if not _is_model(factory.target) and "torch" in sys.modules:
                model = self._build_without_weights(factory.target)
            if is_keras_model(model):
                self._real_models, model = {factory.key: model}, None
            self._meta_models[factory.key] = model
        return self._meta_models[factory.key]

    def _build_without_weights(self, build: Callable[[], Any]) -> Any:
        """A Keras model needs its weights, so its first layer ends the use of meta tensors."""
        from vgganalyze.readers.pytorch.meta_init import AllocationGuard, MetaInitMode

        mode = MetaInitMode()
        # The constructor may read its weights. Any other error recurs in the real build.
        with suppress(InputError), ExitStack() as stack:
            if "keras" in sys.modules:
                stack.enter_context(AllocationGuard(self._title))
                stack.enter_context(watch_keras_layers(mode.disable))
            with mode:
                model = self._build_model(build)
            is_complete = not (mode.is_enabled or mode.has_meta_tensors)
            return model if is_complete or not is_keras_model(model) else None
        return None

    def _get_real_model(self, factory: ModelFactory) -> Any:
        if _is_model(factory.target):
            return factory.target
        if factory.key not in self._real_models:
            self._real_models.clear()  # weights are large
            from vgganalyze.readers.pytorch.meta_init import AllocationGuard
            from vgganalyze.readers.pytorch.state import count_meta_bytes

            if (meta_model := self._meta_models.get(factory.key)) is not None:
                check_available_memory(self._title, count_meta_bytes(meta_model))
            with AllocationGuard(self._title):
                self._real_models[factory.key] = self._build_model(factory.target)
        return self._real_models[factory.key]

    def _build_model(self, build: Callable[[], Any]) -> Any:
        from vgganalyze.readers.pytorch.patches import use_private_generator

        hints = {"TypeError: .*argument": "Keywords for it are given as --arg KEY=VALUE."}
        with (
            wrap_user_errors(f"Building {self._title} fails", hints),
            seed_random_state(),
            use_private_generator(),
        ):
            model = build()
        if not _is_model(model):
            raise InputError(
                f"{self._title} returns an object of type {type(model).__name__}, not a "
                "torch.nn.Module or a Keras model. Name one, or a function that returns one."
            )
        return model


class LiveSource(PythonSource):
    """A model, a class or a function that the caller passes as an object."""

    def __init__(self, target: object) -> None:
        class_name = type(getattr(target, "_orig_mod", target)).__name__
        super().__init__(getattr(target, "__name__", None) or class_name)
        self._target, self._title = target, self._name

    def _find_factory(self, options: Options) -> ModelFactory:
        return ModelFactory(_bind_keywords(self._target, options))


class LibrarySource(PythonSource):
    """A model whose code is all in installed libraries, so that its graphs can be cached."""

    def _get_cache_key(self) -> str | None:
        return self._name

    def _trace_graph(self, options: Options) -> Graph:
        trace = partial(super()._trace_graph, options)
        key = self._get_cache_key() if options.example is None else None
        return load_cached_graph(key, options, trace) if key else trace()


class ZooSource(LibrarySource):
    """`torchvision:NAME` or `timm:NAME`."""

    def __init__(self, text: str) -> None:
        super().__init__(text.strip())
        self._zoo = zoo = self._name.partition(":")[0].lower()
        require_packages(
            f"Reading {self._name}", "timm" if zoo == "timm" else "torch", "torch", zoo
        )

    def _enter_environment(self) -> AbstractContextManager[None]:
        return redirect_stdout_to_stderr()

    def _find_factory(self, options: Options) -> ModelFactory:
        from vgganalyze.readers.pytorch.zoo import find_zoo_model

        name = self._name.partition(":")[2].strip()
        build, default_shapes, self._notes = find_zoo_model(self._zoo, name, options)
        # Some constructors take the input size.
        return ModelFactory(build, repr(build.keywords), default_shapes)


class UserCodeSource(PythonSource):
    """`file.py:name` or `package.module:name`."""

    def __init__(self, text: str) -> None:
        super().__init__(text.strip())
        require_packages(f"Reading {self._name}", "torch", "torch")
        LIBRARIES.is_owned = False
        self._module = UserModule(self._name.rpartition(":")[0])
        self._imports_tensorflow = self._module.contains_pattern(b"tensorflow")

    @contextmanager
    def _enter_environment(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(redirect_stdout_to_stderr())
            stack.enter_context(self._module.enter_environment())
            stack.enter_context(select_torch_backend())
            if self._imports_tensorflow:
                stack.enter_context(redirect_tensorflow_imports(self._notes))
            yield

    def _trace_graph(self, options: Options) -> Graph:
        try:
            return super()._trace_graph(options)
        except InputError as error:  # a module that the code imports may need TensorFlow too
            cause = error.__cause__
            needs_tensorflow = isinstance(cause, ModuleNotFoundError) and cause.name == "tensorflow"
            if self._imports_tensorflow or not needs_tensorflow:
                raise
        self._imports_tensorflow = True
        return super()._trace_graph(options)

    @cached_property
    def _target(self) -> object:
        return self._module.import_attribute(self._title)

    def _find_factory(self, options: Options) -> ModelFactory:
        return ModelFactory(_bind_keywords(self._target, options))


def _bind_keywords(target: Any, options: Options) -> Any:
    """`target` with the keywords of `--arg` and `--classes`, unless it is a model already."""
    keywords = dict(options.args)
    if _is_model(target):
        if keywords or options.classes:
            raise InputError(
                "--arg and --classes go to the code that builds a model, and this one is built "
                "already. Name its class or its function instead."
            )
        return target
    if not callable(target):
        raise InputError(
            f"MODEL names a {type(target).__name__}. Name a model, its class, or a function that "
            "returns one."
        )
    if options.classes:
        parameters = inspect.signature(target).parameters
        names = [name for name in ("num_classes", "n_classes", "classes") if name in parameters]
        if not names:
            raise InputError(
                "--classes sets a keyword num_classes, n_classes or classes, and this code takes "
                "none of them. Give its own keyword with --arg KEY=VALUE."
            )
        keywords[names[0]] = options.classes
    return partial(target, **keywords)


def _is_model(candidate: object) -> bool:
    torch = sys.modules.get("torch")
    return is_keras_model(candidate) or bool(torch and isinstance(candidate, torch.nn.Module))
