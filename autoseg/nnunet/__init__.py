"""Reading the model folders that nnU-Net v2 trains. Nothing that a file names is imported."""
