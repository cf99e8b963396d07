"""nnU-Net v2's model folders, read and written, and the public ones by name. Nothing that a file names is imported."""
