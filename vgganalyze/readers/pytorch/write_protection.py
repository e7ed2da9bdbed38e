"""Protection of the user's tensors from a model that writes to them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vgganalyze.readers.pytorch.tensors import is_meta, unshare_storage


class WriteProtector:
    def __init__(self) -> None:
        self._backups: list[tuple[Tensor, Tensor]] = []  # tensors written to, and what they held

    def protect_tensor(self, tensor: Tensor) -> None:
        """Prepare a write to a tensor that may be the user's: copy it, or plan to restore it."""
        if not (is_meta(tensor) or unshare_storage(tensor)):
            self._backups.append((tensor, tensor.clone()))

    def restore_tensors(self) -> None:
        with torch.inference_mode():
            for tensor, original in reversed(self._backups):
                tensor.data.copy_(original)


def make_unsharing_exports() -> dict[str, Callable[..., Any]]:
    """Replacements for the methods of `Tensor` whose result can write to its memory."""

    def wrap_export(export: Any) -> Callable[..., Any]:
        def export_tensor(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            with torch._C._DisableTorchDispatch():
                unshare_storage(tensor)
            return export(tensor, *args, **kwargs)

        return export_tensor

    return {name: wrap_export(getattr(Tensor, name)) for name in ("numpy", "__dlpack__")}
