"""Singing voice conversion: singing a vocal again in another voice."""
