"""DICOM: series in a tree of files, and segmentations and structure sets in and out."""
