"""The most that autoseg takes. Each is known from a header, before the work that it would cost."""

MAX_VOXELS = 2**31  # of a scan over all its channels, as it is stored and as it is resampled
MAX_SPACING_MM = 999.0  # what converters give the dummy axis of a single slice
MAX_LABELS = 1000
MAX_TEXT_BYTES = 2**28  # of a JSON or CSV file
MAX_MODEL_BYTES = 2**34  # of an archive or a checkpoint, unpacked

# A mask painted in colours has the label values COLOUR + 0xRRGGBB, which no grey value can collide with.
COLOUR = 2**24
