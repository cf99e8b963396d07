"""What each kind of handover adds to a configuration that works alone, and to its cost."""
