"""The inputs of a model that takes images at any resolution, and merges patches into tokens."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from vgganalyze.errors import InputError
from vgganalyze.shapes import InputSpec


def add_image_layout(
    model: Any, specs: list[InputSpec], parameters: Collection[str]
) -> tuple[list[InputSpec], dict[str, Tensor], int]:
    """Return `specs` as the model takes them, the input that gives the size of each image, and the
    number of tokens of all images. For any other model, the last two are empty and 0.
    """
    by_name = {spec.name: spec for spec in specs}
    image, vision = by_name.get("pixel_values"), getattr(model.config, "vision_config", None)
    name = next((x for x in ("image_grid_thw", "image_sizes") if x in parameters), None)
    sizes = (getattr(config, "spatial_merge_size", 0) for config in (vision, model.config))
    merge_size = next(filter(None, sizes), 0)
    if not (image and vision and name and merge_size) or name in by_name or len(image.shape) != 4:
        return specs, {}, 0
    count, channel_count, height, width = image.shape
    patch, multiple = vision.patch_size, vision.patch_size * merge_size
    if height % multiple or width % multiple:
        raise InputError(
            f"{type(model).__name__} needs image sides that are multiples of {multiple}, not "
            f"{height}×{width}. Give another --size."
        )
    row, patch_count = [height, width], count * height * width // patch**2
    if name == "image_grid_thw":  # the image arrives as a list of flattened patches
        row = [1, height // patch, width // patch]
        feature_count = channel_count * getattr(vision, "temporal_patch_size", 1) * patch**2
        by_name[image.name] = image._replace(shape=(patch_count, feature_count))
    return list(by_name.values()), {name: torch.tensor([row] * count)}, patch_count // merge_size**2
