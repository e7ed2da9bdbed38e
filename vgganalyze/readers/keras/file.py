"""Validates and loads a saved Keras model."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

from vgganalyze.errors import InputError
from vgganalyze.isolation.patches import patch_in_thread
from vgganalyze.isolation.random_state import seed_random_state
from vgganalyze.readers.file_validation import make_truncated_file_error, read_file_header
from vgganalyze.readers.keras.imports import reset_layer_names, select_torch_backend
from vgganalyze.readers.keras.keras2.archive import Keras2File, read_keras2_file
from vgganalyze.readers.keras.root_cause import format_root_cause

_CODE_HINT = "Pass the code that builds the model instead, as file.py:function."


def load_model(path: Path) -> Any:
    """Load `path` in safe mode, in which Keras executes no code from the file."""
    is_zip = _validate_file(path)
    if not (keras2_file := _read_keras2_file(path, is_zip)):
        _validate_suffix(path, is_zip)
    with select_torch_backend():
        import keras

    try:
        with seed_random_state(), reset_layer_names(), keras.device("cpu"):
            if keras2_file:
                from vgganalyze.readers.keras.keras2.loader import build_model

                return build_model(keras2_file)
            with patch_in_thread(  # the file's values replace these, so none need be random
                keras.initializers.VarianceScaling,
                __call__=lambda _, shape, dtype=None: keras.ops.zeros(shape, dtype),
            ):
                return keras.saving.load_model(str(path), compile=False, safe_mode=True)
    except InputError as error:
        raise InputError(f"Cannot read {path.name}: {error} {_CODE_HINT}") from error
    except Exception as error:
        cause = format_root_cause(error)
        raise InputError(f"Keras cannot load {path.name}: {cause} {_CODE_HINT}") from error


def _read_keras2_file(path: Path, is_zip: bool) -> Keras2File | None:
    try:
        return read_keras2_file(path, is_zip)
    except (OSError, ValueError, RecursionError, zipfile.BadZipFile, zlib.error) as error:
        raise _make_corrupt_file_error(path, error) from error


def _make_corrupt_file_error(path: Path, error: Exception) -> InputError:
    return InputError(f"{path.name} is corrupt: {format_root_cause(error)} Save it again.")


def _validate_file(path: Path) -> bool:
    """Return whether `path` is a zip archive, and not an HDF5 file."""
    header = read_file_header(path)
    if is_zip := header.startswith(b"PK"):
        if not zipfile.is_zipfile(path):
            raise make_truncated_file_error(path)
    elif header.startswith(b"\x89HDF"):
        _validate_hdf5(path)
    else:
        raise InputError(f"{path.name} is not a Keras model, or is corrupt. Save it again.")
    return is_zip


def _validate_suffix(path: Path, is_zip: bool) -> None:
    if is_zip != (path.suffix.lower() == ".keras"):
        suffix = ".keras" if is_zip else ".h5"
        raise InputError(f"{path.name} is in Keras's {suffix} format. Rename it with that suffix.")


def _validate_hdf5(path: Path) -> None:
    import h5py

    try:
        with h5py.File(path) as file:
            has_config = "model_config" in file.attrs
    except OSError as error:
        if "truncated" in str(error):
            raise make_truncated_file_error(path) from error
        raise _make_corrupt_file_error(path, error) from error
    if not has_config:
        raise InputError(
            f"{path.name} contains only weights, and no architecture. Pass the code that builds "
            'the model, as file.py:function, or save the whole model with model.save("net.keras").'
        )
