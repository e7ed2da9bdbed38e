"""One recorded generation: the model's own greedy `generate`, on tensors without data.

Only the first and the last decode pass are recorded, and those at which a window fills. Costs are
linear in between. Each later one is reached by a second call of `generate`, with a longer prompt.
"""

from itertools import pairwise
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from vgganalyze.errors import InputError
from vgganalyze.graph.step import Kernel, Step
from vgganalyze.readers.pytorch.inputs import get_module_dtype
from vgganalyze.readers.pytorch.object_graph import iter_tensors, list_cache_tensors
from vgganalyze.readers.pytorch.step.kernel_costs import complete_macs
from vgganalyze.readers.pytorch.step.recorder import StepRecorder
from vgganalyze.readers.pytorch.step.recording import StepRecording
from vgganalyze.readers.transformers.inputs import (
    check_length,
    find_pretrained_model,
    name_arguments,
)
from vgganalyze.readers.user_errors import wrap_user_errors


class GenerationRecording(StepRecording):
    def record_generation(self, module: nn.Module) -> Step | None:
        """None if `module` is no transformers model that generates."""
        if not (model := find_pretrained_model(module)) or not model.can_generate():
            return None
        with (
            wrap_user_errors(f"Generation with {self.graph.title} fails"),
            torch.inference_mode(False),
        ):
            return self._record_without_data(self._record_passes, module)

    def _record_passes(self, module: nn.Module) -> Step:
        copy = self._copy_module(module)
        model = find_pretrained_model(copy.module)
        inputs = name_arguments(model, *self._create_inputs(copy.module, get_module_dtype(module)))
        inputs.pop("use_cache", None)
        name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
        if name not in inputs:
            raise InputError(f"--new-tokens needs a prompt of token ids, as the input {name}.")
        prompt_length, new_count = inputs[name].shape[-1], self.config.new_tokens or 1
        description = f"A prompt of {prompt_length:,} with {new_count:,} new tokens"
        note = check_length(model, name, prompt_length + new_count - 1, description)
        with self._start_recorder(copy, []) as recorder:
            recorder.add_tensors(iter_tensors(inputs), is_counted=True)
            with torch.no_grad(), recorder, self._enable_autocast("cpu"):
                _Generator(model, inputs, name, recorder).record_passes(new_count)
        step = recorder.step
        complete_macs([kernel for kernel in step.kernels if kernel.phase == "forward"], self.graph)
        step.notes += [note] * bool(note)
        return step


class _Generator:
    """Calls `generate`, and notes where each forward pass starts and which cache it leaves."""

    def __init__(
        self, model: Any, inputs: dict[str, Any], prompt_name: str, recorder: StepRecorder
    ) -> None:
        self._model, self._inputs, self._prompt_name = model, inputs, prompt_name
        self._recorder, self._kernels = recorder, recorder.step.kernels
        self._pass_starts: list[int] = []
        self._cache_sizes: list[int] = []
        self._windows: set[int] = set()
        start_id = int(inputs[prompt_name].flatten()[0])
        model.generation_config = transformers.GenerationConfig(decoder_start_token_id=start_id)
        model.register_forward_pre_hook(self._start_pass)
        model.register_forward_hook(self._finish_pass)

    def record_passes(self, new_count: int) -> None:
        """`new_count` tokens take a prefill and one decode pass fewer."""
        prompt_length = self._inputs[self._prompt_name].shape[-1]
        self._generate(self._inputs, min(new_count, 2))
        if new_count == 1:
            return
        first, last = prompt_length + 1, prompt_length + new_count - 1
        passes = {first: self._kernels[self._pass_starts[1] :]}
        if len(set(self._cache_sizes)) > 1 or not any(self._cache_sizes):
            for length in sorted(n for n in {*self._windows, last} if first < n <= last):
                passes[length] = self._record_pass(length)
        _set_repeat_counts(passes, last)

    def _record_pass(self, length: int) -> list[Kernel]:
        """The decode pass that sees `length` tokens. The one before it trims windowed caches."""
        start, prompt = len(self._kernels), self._inputs[self._prompt_name]
        mask_name = self._prompt_name.replace("input_ids", "attention_mask")
        inputs = {name: value for name, value in self._inputs.items() if name != mask_name}
        for name in inputs.keys() & {self._prompt_name, "mm_token_type_ids"}:
            padding = inputs[name][:, :1].expand(-1, length - 2 - prompt.shape[-1])
            inputs[name] = torch.cat([inputs[name], padding], 1)
        self._generate(inputs, 3)
        skipped = self._kernels[start : self._pass_starts[-1]]
        allocated = [storage for kernel in skipped for storage in kernel.allocated]
        freed = {storage for kernel in skipped for storage in kernel.freed}
        summary = Kernel("skipped passes", "", "decode", None, repeat_count=0)
        summary.allocated = [storage for storage in allocated if storage not in freed]
        summary.freed = list(freed.difference(allocated))
        self._kernels[start : self._pass_starts[-1]] = [summary]
        return self._kernels[start + 1 :]

    def _generate(self, inputs: dict[str, Any], new_count: int) -> None:
        # Whisper's own `generate` adds a loop over segments around this one.
        transformers.GenerationMixin.generate(
            self._model, **inputs, max_new_tokens=new_count, use_cache=True, do_sample=False,
            logits_processor=transformers.LogitsProcessorList([_select_first_token]),
        )  # fmt: skip

    def _start_pass(self, *_: Any) -> None:
        self._recorder.phase = "decode" if self._pass_starts else "forward"
        self._pass_starts.append(len(self._kernels))

    def _finish_pass(self, _module: nn.Module, _args: Any, result: Any) -> None:
        tensors = list_cache_tensors(result) or []
        for storage in (x for tensor in tensors for x in self._recorder.find_storages(tensor)):
            storage.category = "cache"
        self._cache_sizes.append(sum(tensor.nbytes for tensor in tensors))
        self._recorder.step.cache_bytes = self._cache_sizes[-1]
        cache = result.get("cache")
        for layer in getattr(getattr(cache, "self_attention_cache", cache), "layers", ()):
            self._windows.add(getattr(layer, "sliding_window", None) or 0)


def _select_first_token(ids: Tensor, _scores: Tensor) -> Tensor:
    """Scores that have values, so that the loop can go on."""
    return torch.zeros(len(ids), 1)


def _set_repeat_counts(passes: dict[int, list[Kernel]], last_length: int) -> None:
    """Weight the passes by the trapezoidal rule, which is exact for a piecewise linear cost."""
    lengths = list(passes)
    counts = dict.fromkeys(lengths, 0.0)
    counts[lengths[0]] += 0.5
    counts[lengths[-1]] += 0.5 + last_length - lengths[-1]
    for low, high in pairwise(lengths):
        counts[low] += (high - low) / 2
        counts[high] += (high - low) / 2
    for length, kernels in passes.items():
        for kernel in kernels:
            kernel.repeat_count = counts[length]
