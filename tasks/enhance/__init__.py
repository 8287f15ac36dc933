"""Speech enhancement: removing noise from speech."""
