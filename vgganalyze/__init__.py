"""What a neural network costs, and why.

>>> import vgganalyze
>>> vgganalyze.analyze("D").totals.macs
15470264320

Each function loads on first use, so that importing the package costs next to nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from vgganalyze.errors import InputError

if TYPE_CHECKING:
    from vgganalyze.api.build import build
    from vgganalyze.api.calibrate import calibrate
    from vgganalyze.api.check import check
    from vgganalyze.api.compare import compare
    from vgganalyze.api.diagram import diagram
    from vgganalyze.api.explain import explain
    from vgganalyze.api.latency import latency
    from vgganalyze.api.memory import memory
    from vgganalyze.api.presets import presets
    from vgganalyze.api.probe import probe
    from vgganalyze.api.report import report
    from vgganalyze.api.scales import scales
    from vgganalyze.api.stacks import stacks
    from vgganalyze.api.summary import analyze
    from vgganalyze.api.verify import verify

__version__ = "0.2.0"
__all__ = [
    "InputError",
    "analyze",
    "build",
    "calibrate",
    "check",
    "compare",
    "diagram",
    "explain",
    "latency",
    "memory",
    "presets",
    "probe",
    "report",
    "scales",
    "stacks",
    "verify",
]

_MODULES = {"analyze": "summary"}  # any other function is in the module of its own name


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'vgganalyze' has no attribute {name!r}")
    function = getattr(import_module(f"vgganalyze.api.{_MODULES.get(name, name)}"), name)
    globals()[name] = import_module("vgganalyze.api.result").remember_input_files(function)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
