"""Seeded random numbers for a model's code, so that stochastic control flow is reproducible."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from vgganalyze.isolation.patches import is_single_threaded, patch_in_thread

# The generator to pass to PyTorch's random operators, where its global one cannot be seeded.
PRIVATE_TORCH_GENERATOR: ContextVar[Any] = ContextVar("private_torch_generator", default=None)
_SAVED_GENERATORS: ContextVar[object] = ContextVar("saved_generators", default=None)


@contextmanager
def seed_random_state() -> Iterator[None]:
    """Seed Python, NumPy and PyTorch with 0 in this block, without affecting the caller's state.

    Restoring a global generator would rewind any other thread that draws from it. If there are
    other threads, this one is redirected to private generators, which yield the same numbers.
    """
    import random

    numpy_random, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
    with ExitStack() as stack:
        if is_single_threaded():
            _save_global_generators(stack, random, numpy_random, torch)
            random.seed(0)
            if numpy_random:
                numpy_random.seed(0)
            if torch:
                torch.default_generator.manual_seed(0)
        else:
            _use_private_generators(stack, random, numpy_random, torch)
        yield


def has_drawn_host_numbers() -> bool:
    """Whether this thread has used Python's or NumPy's generator since `seed_random_state`.

    It draws from both, so call it once, at the end of that block.
    """
    import random

    modules = filter(None, (random, sys.modules.get("numpy.random")))
    return any(module.random() != _draw_first_number(module) for module in modules)


@cache
def _draw_first_number(module: Any) -> object:
    return (getattr(module, "RandomState", None) or module.Random)(0).random()


def _save_global_generators(stack: ExitStack, random: Any, numpy_random: Any, torch: Any) -> None:
    """Restore them on exit, unless an enclosing block does."""
    has_cuda = bool(torch and torch.cuda.is_initialized())
    if _SAVED_GENERATORS.get() == (generators := (numpy_random, torch, has_cuda)):
        return
    stack.enter_context(_SAVED_GENERATORS.set(generators))
    stack.callback(random.setstate, random.getstate())
    if numpy_random:
        stack.callback(numpy_random.set_state, numpy_random.get_state())
    if torch:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
    if has_cuda:
        stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())


def _use_private_generators(stack: ExitStack, random: Any, numpy_random: Any, torch: Any) -> None:
    stack.enter_context(patch_in_thread(random, **_get_methods(random.Random(0), random)))
    if numpy_random:
        methods = _get_methods(numpy_random.RandomState(0), numpy_random)
        stack.enter_context(patch_in_thread(numpy_random, **methods))
    if torch:
        generator = torch.Generator().manual_seed(0)
        stack.enter_context(PRIVATE_TORCH_GENERATOR.set(generator))
        methods = {
            "manual_seed": lambda seed: generator.manual_seed(int(seed)),
            "seed": generator.seed,
            "get_rng_state": generator.get_state,
            "set_rng_state": generator.set_state,
        }
        for module in (torch, torch.random):
            stack.enter_context(patch_in_thread(module, **methods))


def _get_methods(generator: object, module: Any) -> dict[str, Any]:
    """The methods of `generator` that `module` exports as functions."""
    return {name: getattr(generator, name) for name in module.__all__ if hasattr(generator, name)}
