"""How far a prediction may be from a measurement, and what it rests on."""

from typing import NamedTuple

from vgganalyze.devices.profiles import DeviceProfile
from vgganalyze.formatting import format_percent

# The factors by which the device's time may be further off, for each kind of unmeasured work.
_SHORT_KERNEL_FACTOR, _UNMEASURED_FACTOR, _BACKWARD_FACTOR = 1.6, 1.25, 1.15
_HOST_RANGE = (0.6, 1.8)  # a named GPU's host may have any CPU
_CALIBRATED_HOST_RANGE = (0.8, 1.5)  # the time of a model's own Python code is an estimate
_NOTED_SHARE = 0.1


class TimeShares(NamedTuple):
    """Shares of the device's time. `waiting` is instead the host's share of the step's time.

    `short` is in kernels that are bound by their launch, and `other_dtype` in products whose dtype
    the profile was not fitted to.
    """

    short: float
    other_dtype: float
    backward: float
    decoding: float
    waiting: float


class Uncertainty(NamedTuple):
    """Each range has the low and the high ratio of a measured time to the predicted one."""

    device_range: tuple[float, float]
    host_range: tuple[float, float]
    notes: list[str]


def estimate_uncertainty(profile: DeviceProfile, shares: TimeShares) -> Uncertainty:
    (low, high), notes = profile.error_range, [_describe_source(profile)]
    unmeasured_share = max(shares.other_dtype, shares.decoding)
    factor = _UNMEASURED_FACTOR**unmeasured_share
    if not profile.is_fully_timed:
        factor *= _BACKWARD_FACTOR**shares.backward
    if shares.decoding:
        notes.append(
            "These rates are not fitted to the decoding of a generation, so the range is wider."
        )
    if shares.other_dtype > _NOTED_SHARE:
        notes.append("Some products have a dtype that was not timed, so the range is wider.")
    if profile.calibration:
        host_range = _HOST_RANGE if shares.decoding else _CALIBRATED_HOST_RANGE
        host_range = (low, high) if profile.back_end.is_host else host_range
    else:
        host_range = _HOST_RANGE
        if not profile.is_fully_timed:
            factor *= _SHORT_KERNEL_FACTOR**shares.short
        if shares.backward and not profile.is_fully_timed:
            notes.append("The backward pass is scaled from an RTX 3090's, so the range is wider.")
        if (share := max(shares.short, shares.waiting)) > _NOTED_SHARE:
            notes.append(
                f"Launches and short kernels take {format_percent(share, 0)} of this time, "
                "as is usual at batch 1. It rests on typical overheads and depends on the host's "
                "CPU, so the range is wider."
            )
    return Uncertainty((low / factor, high * factor), host_range, notes)


def _describe_source(profile: DeviceProfile) -> str:
    if calibration := profile.calibration:
        return f"The rates were measured on {profile.title}, in {calibration.format_setup()}."
    if profile.basis == "calibrated" and profile.is_fully_timed:
        return "The rates are fitted to this GPU's timings of inference and training steps."
    if profile.basis == "calibrated":
        return (
            "The rates are fitted to this GPU's timings of image models at large batches, in "
            "inference under float16 autocast."
        )
    return "The rates are scaled from this GPU's specification, and from timings of other GPUs."
