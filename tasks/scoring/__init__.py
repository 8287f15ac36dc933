"""What score.py shares among the tasks."""
