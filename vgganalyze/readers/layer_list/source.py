"""A preset, a layer list or a file that holds one."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from vgganalyze.config.file_reading import read_bounded_file
from vgganalyze.config.options import Options
from vgganalyze.errors import InputError
from vgganalyze.graph.core import Graph
from vgganalyze.limits import MAX_LAYER_LIST_BYTES
from vgganalyze.readers.layer_list.lowering import SizeChecker, lower_layer_list
from vgganalyze.readers.layer_list.parser import LayerEntry, parse_layer_list
from vgganalyze.readers.layer_list.presets import find_preset
from vgganalyze.readers.source import ModelSource

_MAX_NAME_LENGTH = 60
_MAX_UNCHECKED_LAYERS = 1000  # a longer list is slow to lower, only to fail at its end


class LayerListSource(ModelSource):
    def __init__(self, model: str | Path) -> None:
        self._metadata: dict[str, Any]
        self._file_name = str(model) if isinstance(model, Path) else ""
        if isinstance(model, Path):
            self._text = _read_list_file(model)
            self._metadata = {"name": model.name, "title": model.stem}
        elif match := find_preset(model.strip()):
            preset = match[0]
            self._text = preset.layers
            self._metadata = {"name": preset.name, "title": preset.title, "preset": preset.name}
        else:
            self._text = model
            self._metadata = {"title": "this network"}
        self._entries = parse_layer_list(self._text, self._file_name)
        if "name" not in self._metadata:
            self._metadata["name"] = _make_list_name(self._text, self._entries)

    def _trace_graph(self, options: Options) -> Graph:
        if len(self._entries) > _MAX_UNCHECKED_LAYERS:
            self.check_input_size(options)
        return lower_layer_list(
            self._entries, self._text, options, self._file_name, **self._metadata
        )

    def check_input_size(self, options: Options) -> None:
        self._size_checker.check_input(options)

    @cached_property
    def _size_checker(self) -> SizeChecker:
        return SizeChecker(self._entries)


def _make_list_name(text: str, entries: Sequence[LayerEntry]) -> str:
    """A short list names itself. A long one is named by its weight layers, as VGG16 is."""
    if len(name := " ".join(text.split())) <= _MAX_NAME_LENGTH and "#" not in name:
        return name
    depth = sum(entry.layer.kind in ("conv", "fc") for entry in entries)
    return f"{depth or len(entries):,}-layer network"


def _read_list_file(path: Path) -> str:
    hint = "A model file's name must end in .onnx, .keras or .h5."
    data = read_bounded_file(path, MAX_LAYER_LIST_BYTES, "a layer list", hint)
    if b"\0" in data:
        raise InputError(f"{path} is not UTF-8 text; it may be UTF-16. Save the list as UTF-8.")
    return data.decode("utf-8-sig", errors="replace")
