"""Model + scan -> mask."""
