"""Bandwidth extension: restoring the high band of narrow-band speech."""
