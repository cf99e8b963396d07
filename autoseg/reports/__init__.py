"""What people read: progress, tables and pictures."""
