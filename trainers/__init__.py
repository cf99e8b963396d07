"""Plan + cases -> model."""
