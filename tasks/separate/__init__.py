"""Music source separation: splitting a song into stems."""
