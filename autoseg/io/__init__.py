"""Files to volumes, and masks back to files."""
