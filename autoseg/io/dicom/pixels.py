"""A DICOM file's pixel values, however they are compressed, signed and scaled."""

import tempfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from pydicom import Dataset, encaps, pixels, uid
from pydicom.pixels.utils import get_j2k_parameters

from autoseg.core.errors import AutosegError
from autoseg.io.dicom.planes import frame_count, frame_lookups, number

_DEFLATED_FRAMES, _UNCOMPRESSED_FRAMES = "1.2.840.10008.1.2.8.1", "1.2.840.10008.1.2.1.98"
_JPEG_2000 = (*uid.JPEG2000TransferSyntaxes, uid.JPEG2000MCLossless, uid.JPEG2000MC)
_DECODERS = {
    **{f"1.2.840.10008.1.2.4.{process}": "jpeg8_decode" for process in (50, 51, 53, 55, 57, 70)},
    **{f"1.2.840.10008.1.2.4.{process}": "jpegxl_decode" for process in (110, 111, 112)},
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls_decode"),
    **dict.fromkeys(_JPEG_2000, "jpeg2k_decode"),
}
_END_OF_JPEG = b"\xff\xd9"
_LUMINANCE = (0.299, 0.587, 0.114)


def values_of(dataset: Any, wanted: Collection[int], channels: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yields the wanted frames with their real values as (channel, row, column), in which brighter is higher."""
    for (index, stored), value in zip(frames_of(dataset, set(wanted)), _lookups(dataset, set(wanted)), strict=False):
        colours = dataset.get("PhotometricInterpretation")
        if colours == "PALETTE COLOR":
            stored = pixels.apply_color_lut(stored, dataset)[..., :3]
            stored = stored >> 8 if stored.max() > 255 else stored
        if stored.ndim == 3:
            yield index, np.moveaxis(stored, -1, 0).astype(int) if channels == 3 else (stored @ _LUMINANCE)[None]
            continue
        values = stored if stored.dtype.kind == "f" else stored.astype(np.int64)
        inverted = colours == "MONOCHROME1" and dataset.get("Modality") not in ("CT", "PT")  # theirs have units
        if table := value("ModalityLUTSequence"):
            (holder := Dataset()).ModalityLUTSequence = table
            holder.file_meta = dataset.file_meta
            values = pixels.apply_modality_lut(values, holder).astype(np.int64)
            values = 2 ** table[0].LUTDescriptor[2] - 1 - values if inverted else values
        else:
            if inverted:
                values = (2 ** _bits(dataset) if stored.dtype.kind == "u" else 0) - 1 - values
            slope, intercept = number(value("RescaleSlope")) or 1.0, number(value("RescaleIntercept"))
            whole = float(slope).is_integer() and float(intercept).is_integer()
            values = values * int(slope) + int(intercept) if whole else values * slope + intercept
        yield index, values[None]


def _lookups(dataset: Any, wanted: set[int]) -> Iterator[Any]:
    return (value for index, value in enumerate(frame_lookups(dataset)) if index in wanted)


def _bits(dataset: Any) -> int:
    return int(dataset.get("BitsStored") or dataset.BitsAllocated)


def frames_of(dataset: Any, wanted: Collection[int] | None = None) -> Iterator[tuple[int, np.ndarray]]:
    """Yields the stored values of the wanted frames, or of all, as (row, column), with any colours last as RGB."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if not any(f"{kind}PixelData" in dataset for kind in ("", "Float", "DoubleFloat")):
        raise ValueError("it ends before its pixels do")
    for keyword, default in (("SamplesPerPixel", 1), ("PixelRepresentation", 0), ("BitsStored", _bits(dataset))):
        setattr(dataset, keyword, dataset.get(keyword) or default)
    dataset.PhotometricInterpretation = dataset.get("PhotometricInterpretation") or "MONOCHROME2"
    dataset.NumberOfFrames = frame_count(dataset)
    indices = [index for index in range(dataset.NumberOfFrames) if wanted is None or index in wanted]
    if syntax in uid.UncompressedTransferSyntaxes and dataset.BitsAllocated != 12:
        yield from ((index, _native(dataset, index)) for index in indices)
    elif syntax in (*_DECODERS, uid.RLELossless, _DEFLATED_FRAMES, _UNCOMPRESSED_FRAMES):
        frames = encaps.generate_frames(dataset.PixelData, number_of_frames=dataset.NumberOfFrames)
        chosen = set(indices)
        yield from ((index, _decoded(frame, dataset, index)) for index, frame in enumerate(frames) if index in chosen)
    else:
        stored = _by_gdcm(dataset)
        yield from ((index, stored[index]) for index in indices)


def _native(dataset: Any, index: int) -> np.ndarray:
    size = dataset.Rows * dataset.Columns
    if dataset.BitsAllocated == 1:  # a frame need not begin on a whole byte
        start, skipped = divmod(index * size, 8)
        content = dataset.PixelData[start : start + size // 8 + 2]
        return _unpacked(content, skipped, dataset)
    stored = pixels.pixel_array(dataset, index=index, correct_unused_bits=False)
    stored = stored.astype(stored.dtype.newbyteorder("="))
    if stored.dtype.kind == "f":
        return stored
    below = int(number(dataset.get("HighBit"))) + 1 - _bits(dataset)
    # A few files keep their values in the high bits. More only say so.
    return _signed(stored >> below if below > 0 and not (stored % 2**below).any() else stored, _bits(dataset), dataset)


def _unpacked(content: bytes, skipped: int, dataset: Any) -> np.ndarray:
    bits = np.unpackbits(np.frombuffer(content, np.uint8), bitorder="little")[skipped:]
    return bits[: dataset.Rows * dataset.Columns].reshape(dataset.Rows, dataset.Columns)


def _signed(stored: np.ndarray, bits: int, dataset: Any) -> np.ndarray:
    """Keeps the low `bits`, with the header's sign. The others may hold an overlay, or a codec's idea of the sign."""
    stored = stored.view(f"{'i' if dataset.PixelRepresentation else 'u'}{stored.itemsize}")
    unused = max(8 * stored.itemsize - bits, 0)
    return stored << unused >> unused


def _decoded(frame: bytes, dataset: Any, index: int) -> np.ndarray:
    syntax, shape = dataset.file_meta.TransferSyntaxUID, (dataset.Rows, dataset.Columns)
    if syntax in (_DEFLATED_FRAMES, _UNCOMPRESSED_FRAMES):
        content = zlib.decompress(frame, -zlib.MAX_WBITS) if syntax == _DEFLATED_FRAMES else frame
        if dataset.BitsAllocated == 1:
            return _unpacked(content, 0, dataset)
        count = dataset.Rows * dataset.Columns * dataset.SamplesPerPixel
        stored = np.frombuffer(content, f"<u{dataset.BitsAllocated // 8}", count)
    elif syntax == uid.RLELossless:
        if dataset.BitsAllocated > 1:
            return pixels.pixel_array(dataset, index=index)
        content = bytes(imagecodecs.packbits_decode(frame[64:]))  # one segment, after the header
        if len(content) < dataset.Rows * dataset.Columns:
            return _unpacked(content, 0, dataset)
        stored = np.frombuffer(content, np.uint8, dataset.Rows * dataset.Columns)
    else:
        stored = _by_codec(frame, dataset, index)
    stored = np.ascontiguousarray(stored).reshape(shape if dataset.SamplesPerPixel == 1 else (*shape, -1))
    bits = get_j2k_parameters(frame).get("precision") if syntax in _JPEG_2000 else None
    return stored if stored.dtype.kind == "f" else _signed(stored, bits or _bits(dataset), dataset)


def _by_codec(frame: bytes, dataset: Any, index: int) -> np.ndarray:
    decoder = _DECODERS[dataset.file_meta.TransferSyntaxUID]
    if decoder == "jpeg8_decode" and _END_OF_JPEG not in frame[-64:]:
        raise ValueError("its JPEG ends early")  # the decoder would fill the rest with grey
    space = "YCBCR" if dataset.PhotometricInterpretation.startswith("YBR") else "RGB"
    options = {"colorspace": space, "outcolorspace": "RGB"} if decoder == "jpeg8_decode" else {}
    try:
        return getattr(imagecodecs, decoder)(frame, **options if dataset.SamplesPerPixel == 3 else {})
    except RuntimeError:
        if decoder != "jpeg8_decode":
            raise
        return _by_gdcm(dataset)[index]  # it knows the faults of old scanners' encoders


def _by_gdcm(dataset: Any) -> np.ndarray:
    """Returns all frames, from a copy that has nothing for GDCM to rescale or invert."""
    import SimpleITK

    sitk: Any = SimpleITK
    syntax, bare = dataset.file_meta.TransferSyntaxUID, dataset.group_dataset(0x28)
    refusal = AutosegError(
        f"{dataset.filename} is compressed as {syntax.name}, which cannot be decoded here. Export it uncompressed."
    )
    if not syntax.is_transfer_syntax or syntax in uid.MPEGTransferSyntaxes:
        raise refusal
    for keyword in ("RescaleSlope", "RescaleIntercept", "ModalityLUTSequence"):
        bare.pop(keyword, None)
    if bare.SamplesPerPixel == 1:
        bare.add_new("PhotometricInterpretation", "CS", "MONOCHROME2")
    bare.SOPClassUID, bare.SOPInstanceUID = uid.SecondaryCaptureImageStorage, uid.generate_uid()
    bare["PixelData"], bare.file_meta = dataset["PixelData"], dataset.file_meta
    with tempfile.TemporaryDirectory() as folder:
        bare.save_as(path := Path(folder, "pixels.dcm"), enforce_file_format=True)
        try:
            stored = sitk.GetArrayFromImage(sitk.ReadImage(str(path), imageIO="GDCMImageIO"))
        except RuntimeError:
            raise refusal from None
    return stored
