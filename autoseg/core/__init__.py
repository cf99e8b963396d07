"""What every package needs: errors, limits, units, progress, parallel work, atomic files and the volume type."""
