"""The default inputs of a transformers model, and the longest sequences that it takes."""

import inspect
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vgganalyze.config.options import Options
from vgganalyze.errors import InputError
from vgganalyze.formatting import format_shape
from vgganalyze.readers.transformers.image_layout import add_image_layout
from vgganalyze.readers.transformers.placeholders import get_placeholder_id, list_placeholder_ids
from vgganalyze.shapes import InputSpec, Shape, resize_inputs

DEFAULT_TOKEN_COUNT = 512
_DEFAULT_IMAGE_SIDE = 224
_DETECTOR_IMAGE_SIDE = 800
_DEFAULT_FRAME_COUNT = 16
_AUDIO_SAMPLE_COUNT = 160_000  # 10 seconds at 16 kHz
_AUDIO_FRAME_COUNT = 1000
_LENGTH_KEYS = (
    "max_target_positions", "max_position_embeddings", "n_positions", "max_seq_len", "n_ctx"
)  # fmt: skip
_INTEGER_INPUT = re.compile(r"_ids$|attention_mask$|^labels$")
_POSITION_TABLE = re.compile(r"(?!.*rel)(?:wpe|.*pos.*(?:emb|enc).*|embed_positions)")


class LengthLimit(NamedTuple):
    """`table` names the position table that sets the limit. Without one, longer inputs run."""

    token_count: int
    table: str = ""


class ResolvedInputs(NamedTuple):
    """Each row of `input_ids` holds the `placeholders`. `layout` has inputs with fixed values."""

    specs: Sequence[InputSpec]
    placeholders: Sequence[int] = ()
    layout: Mapping[str, Tensor] = {}


def find_pretrained_model(module: nn.Module) -> Any:
    """`module` if it is a transformers model, the one that it wraps, as peft does, or None."""
    base = sys.modules.get("transformers.modeling_utils")
    if base is None or not hasattr(module, "main_input_name"):
        return None
    return next((x for x in module.modules() if isinstance(x, base.PreTrainedModel)), None)


def resolve_input_specs(model: Any, options: Options) -> ResolvedInputs:
    """The inputs of `options`, by name, and defaults for the others that `model` needs."""
    parameters = _list_parameters(model)
    given = {
        spec.name or (parameters[index] if index < len(parameters) else ""): spec
        for index, spec in enumerate(options.inputs)
    }
    batch = next((spec.shape[0] for spec in options.inputs if spec.shape), 1)
    specs = [
        InputSpec((batch, *_find_default_shape(model, name, options)), name=name)
        for name in _list_required_inputs(model, parameters, options, given)
        if name not in given and name.replace("input_ids", "inputs_embeds") not in given
    ]
    specs += [spec._replace(name=name) for name, spec in given.items()]
    specs.sort(key=lambda spec: [*parameters, spec.name].index(spec.name))
    if options.size and not any(spec.name.startswith("pixel_values") for spec in specs):
        raise InputError(
            f"--size {format_shape(options.size)} needs an image input, and this model takes "
            f"{specs[0].name}. Use --tokens or --input."
        )
    specs = [
        spec._replace(dtype=spec.dtype or ("int64" if _INTEGER_INPUT.search(spec.name) else None))
        for spec in specs
    ]
    specs = list(resize_inputs(specs, "batch", (options.batch,))) if options.batch else specs
    return _add_placeholders(
        model, specs, is_length_fixed=bool(options.tokens) or "input_ids" in given
    )


def _add_placeholders(model: Any, specs: list[InputSpec], is_length_fixed: bool) -> ResolvedInputs:
    parameters = _list_parameters(model)
    ids = next((spec for spec in specs if spec.name == "input_ids" and len(spec.shape) == 2), None)
    if not ids:
        return ResolvedInputs(specs)
    specs, layout, token_count = add_image_layout(model, specs, parameters)
    (batch, length), image_id = ids.shape, get_placeholder_id(model, "image")
    placeholders = [] if image_id is None else [image_id] * (token_count // batch)
    if not (placeholders := placeholders or list_placeholder_ids(model, specs, batch)):
        return ResolvedInputs(specs, (), layout)
    if not is_length_fixed:
        length = min(length + len(placeholders), find_context_length(model) or sys.maxsize)
    if length <= len(placeholders):
        raise InputError(
            f"A sequence of {length:,} tokens is too short: it must hold the {len(placeholders):,} "
            "tokens of its image or audio, and some text. Increase --tokens."
        )
    specs[specs.index(ids)] = ids._replace(shape=(batch, length))
    if layout and "mm_token_type_ids" in parameters:
        tokens = create_token_ids(model, (batch, length), placeholders)
        layout["mm_token_type_ids"] = torch.isin(tokens, torch.tensor(placeholders)).long()
    return ResolvedInputs(specs, placeholders, layout)


def create_token_ids(model: Any, shape: Shape, placeholders: Sequence[int]) -> Tensor:
    """Sequences without padding. A classifier may look for the end-of-sequence token."""
    config = model.config.get_text_config()
    reserved = [value for key, value in vars(config).items() if key.endswith("token_id")]
    reserved += set(placeholders)
    ids = torch.full(shape, next(i for i in range(len(reserved) + 1) if i not in reserved))
    ids[..., 1 : 1 + len(placeholders)] = torch.tensor(placeholders)
    eos_id = getattr(config, "eos_token_id", None)
    if "Classification" in type(model).__name__ and isinstance(eos_id, int):
        ids[..., -1] = eos_id
    return ids


def select_cache_mode(model: Any, inputs: dict[str, Any], is_training: bool) -> dict[str, Any]:
    """A model that generates fills its cache, whatever its config saved, but not in training."""
    parameters = _list_parameters(model)
    if "use_cache" in parameters and (is_training or model.can_generate()):
        return inputs | {"use_cache": not is_training}
    return inputs


def add_labels(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """A language model computes its own loss, from labels."""
    ids = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    takes_labels = "labels" in _list_parameters(model)
    if takes_labels and ids is not None and model.get_output_embeddings() is not None:
        return {"labels": ids} | inputs
    return inputs


def name_arguments(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(_list_parameters(model), args, strict=False)) | kwargs


def check_inputs(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    """Refuse a sequence beyond a position table, and return notes on the inputs."""
    parameters = _list_parameters(model)
    inputs = name_arguments(model, args, kwargs)
    notes = [
        check_length(model, name, ids.shape[-1], f"A sequence of {ids.shape[-1]:,} tokens")
        for name in ("input_ids", "decoder_input_ids")
        if isinstance(ids := inputs.get(name), Tensor) and ids.dim()
    ]
    if "pixel_values" in parameters and "input_ids" in inputs and "pixel_values" not in inputs:
        notes.append("The input is text alone, so the image encoder does not run.")
    return list(dict.fromkeys(filter(None, notes)))


def find_context_length(model: Any) -> int | None:
    """The limit on the input whose length `--tokens` sets."""
    parameters = _list_parameters(model)
    name = next((x for x in ("input_ids", "decoder_input_ids") if x in parameters), None)
    limit = find_length_limit(model, name) if name else None
    return limit.token_count if limit else None


def find_length_limit(model: Any, input_name: str = "input_ids") -> LengthLimit | None:
    """The limit on the token input `input_name`, from the config and the position table."""
    is_decoder = input_name.startswith("decoder")
    if model.config.is_encoder_decoder:
        model = model.get_decoder() if is_decoder else model.get_encoder()
    elif hasattr(model, "text_model"):
        model = model.text_model
    elif model.config.get_text_config() is not model.config:
        model = model.get_decoder()
    config = model.config.get_text_config() if hasattr(model, "config") else None
    lengths = (getattr(config, key, None) for key in _LENGTH_KEYS[not is_decoder :])
    length = next((n for n in lengths if isinstance(n, int) and n > 0), None)
    if length is None:
        return None
    for path, table in (*model.named_modules(), *model.named_buffers()):
        if not _POSITION_TABLE.fullmatch(path.rpartition(".")[2]):
            continue
        if isinstance(table, nn.Embedding) and table.num_embeddings >= length:
            first_row = getattr(table, "offset", None)
            if first_row is None:  # RoBERTa counts positions from the padding index
                first_row = 0 if table.padding_idx is None else table.padding_idx + 1
            return LengthLimit(min(length, table.num_embeddings - first_row), path)
        if isinstance(table, Tensor) and table.shape[:1] == (length,):
            return LengthLimit(length, path)
    return LengthLimit(length)


def check_length(model: Any, input_name: str, token_count: int, description: str) -> str:
    """Refuse a length beyond a position table. Return a note for one beyond the config's."""
    limit = find_length_limit(model, input_name)
    if limit is None or token_count <= limit.token_count:
        return ""
    if limit.table:
        raise InputError(
            f"{description} is too long: the position table {limit.table} of "
            f"{type(model).__name__} holds {limit.token_count:,} tokens."
        )
    return f"{description} exceeds the model's context length of {limit.token_count:,} tokens."


def _list_parameters(model: Any) -> list[str]:
    return list(inspect.signature(model.forward).parameters)


def _list_required_inputs(
    model: Any, parameters: list[str], options: Options, given: Collection[str]
) -> list[str]:
    main_names = model.main_input_name
    names = [main_names] if isinstance(main_names, str) else list(main_names)
    if not set(names) <= set(parameters):  # the class inherits the default name
        names = parameters[:1]
    if names == ["inputs"] and "inputs" not in given:  # a synonym of a more specific parameter
        encoder_name = getattr(getattr(model, "encoder", None), "main_input_name", None)
        candidates = (encoder_name, "pixel_values", "input_ids")
        names = [name for name in candidates if name in parameters][:1] or names
    if {"input_ids", "pixel_values"} <= set(parameters) and not model.can_generate():
        is_dual_encoder = hasattr(model, "vision_model") and hasattr(model, "text_model")
        names = ["input_ids", "pixel_values"] if is_dual_encoder else names
    elif "input_ids" in parameters and model.can_generate() and "input_ids" not in names:
        names.append("input_ids")
    if "decoder_input_ids" in parameters and model.config.is_encoder_decoder:
        names.append("decoder_input_ids")
    # Without a placeholder token, the image precedes the text, and the model's loss expects it.
    is_captioner = model.can_generate() and get_placeholder_id(model, "image") is None
    has_image = any(name.startswith("pixel_values") for name in (*names, *given))
    if "pixel_values" in parameters and not has_image:
        names += ["pixel_values"] * bool(options.size or (options.train and is_captioner))
    for name, parameter in inspect.signature(model.forward).parameters.items():
        if name.endswith("input_ids") and parameter.default is parameter.empty:
            names.append(name)
    return list(dict.fromkeys(names))


def _find_default_shape(model: Any, name: str, options: Options) -> Shape:
    """The shape of one sample."""
    config = model.config
    if name.endswith("input_ids"):
        takes_text = "input_ids" in _list_parameters(model)
        count = options.tokens
        if name.startswith("decoder"):
            count = options.decoder_tokens or (None if takes_text else count) or options.is_prefill
        limit = find_length_limit(model, name)
        return (
            int(count or 0)
            or min(DEFAULT_TOKEN_COUNT, limit.token_count if limit else sys.maxsize),
        )
    modality_key = "vision_config" if name.startswith("pixel") else "audio_config"
    for key in ("encoder", "encoder_config", modality_key):
        config = getattr(config, key, None) or config
    if name.startswith("pixel_values"):
        is_detector = re.search("Detection|Detr|Segmentation", type(model).__name__)
        default_side = _DETECTOR_IMAGE_SIDE if is_detector else _DEFAULT_IMAGE_SIDE
        side = getattr(config, "image_size", None) or default_side
        sides = options.size or ((side, side) if isinstance(side, int) else tuple(side))
        frames = getattr(config, "num_frames", None) or getattr(config, "frames_per_clip", None)
        is_video = "video" in name or (frames and "ForImage" not in type(model).__name__)
        frame_shape = (frames or _DEFAULT_FRAME_COUNT,) * bool(is_video)
        return (*frame_shape, getattr(config, "num_channels", 3), *sides)
    bin_count = getattr(config, "num_mel_bins", None)
    if name == "input_values":
        if bin_count and hasattr(config, "max_length"):  # a spectrogram
            return config.max_length, bin_count
        channel_count = getattr(config, "audio_channels", None)
        return (channel_count, _AUDIO_SAMPLE_COUNT) if channel_count else (_AUDIO_SAMPLE_COUNT,)
    if name == "input_features":
        if bin_count and hasattr(config, "max_source_positions"):  # Whisper takes 30 seconds
            return bin_count, 2 * config.max_source_positions
        keys = ("num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim")
        if width := next(filter(None, (getattr(config, key, None) for key in keys)), None):
            return _AUDIO_FRAME_COUNT, width
    raise InputError(
        f"{type(model).__name__} takes {name}, whose shape its config does not give. Give it as "
        f"--input {name}=SHAPE."
    )
