"""How each channel is normalised, and whether scans are cropped."""

from autoseg.core.errors import AutosegError
from autoseg.datasets.channels import channel_key
from autoseg.plans.fingerprint import ChannelFacts, Fingerprint
from autoseg.plans.plan import Options
from autoseg.plans.preparation import Channel, CtWindow, Normalisation, Preparation

# nnU-Net's channel names that stand for a normalisation.
_BY_NAME: dict[str, Normalisation] = {"ct": "ct", "nonorm": "none", "rescaleto01": "rescale", "rgbto01": "rgb"}
_REASONS = {
    "ct": "CT is clipped to the foreground's percentiles and scaled alike in every scan",
    "zscore": "each scan is scaled by its own mean and deviation",
    "masked_zscore": "scans are largely zero, so each is scaled by its non-zero part",
}


def plan_preparation(
    fingerprint: Fingerprint, axis_order: tuple[int, ...], options: Options
) -> tuple[Preparation, dict[str, str]]:
    # With labels on zeros, neither cropping nor a non-zero mask can be trusted.
    crop = not fingerprint.foreground_outside_crop
    masked = crop and fingerprint.median_share_after_crop < 0.75
    channels = tuple(_channel(facts, masked) for facts in fingerprint.channels)
    reasons = {
        "modality": fingerprint.channels[0].source,
        "normalisation": "; ".join(
            dict.fromkeys(_REASONS.get(c.normalisation, "as the channel's name asks") for c in channels)
        ),
        "cropping": f"it leaves {fingerprint.median_share_after_crop:.0%} of the median scan"
        if crop
        else "some labels lie outside their image's non-zero box",
    }
    preparation = Preparation(
        channels=channels,
        pictures=fingerprint.pictures,
        crop_to_nonzero=crop,
        axis_order=axis_order,
        slab_correction=options.slab_correction,
        bias_correction=options.bias_correction,
        mask=options.mask,
    )
    if preparation.corrections:
        if all(channel.normalisation == "ct" for channel in channels):
            raise AutosegError("--bias-correction, --slab-correction and --mask are for MR, and these scans are CT.")
        reasons["corrections"] = "as asked for; prediction repeats them"
    return preparation, reasons


def _channel(facts: ChannelFacts, masked: bool) -> Channel:
    normalisation = _BY_NAME.get(
        "ct" if facts.hounsfield else channel_key(facts.name), "masked_zscore" if masked else "zscore"
    )
    if normalisation != "ct":
        return Channel(name=facts.name, normalisation=normalisation)
    low, high, std = facts.percentile_00_5, facts.percentile_99_5, facts.std
    if low == high:  # a foreground of one value, as in a drawn phantom, would be clipped to a blank
        low, high, std = low - 100, high + 100, 50
    window = CtWindow(low=low, high=high, mean=facts.mean, std=std)
    return Channel(name=facts.name, normalisation="ct", ct=window, expects_negatives=facts.always_negative)
