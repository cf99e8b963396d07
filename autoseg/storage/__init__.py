"""What autoseg keeps on disk: workspaces and models."""
