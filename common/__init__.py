"""What the training scripts share. Nothing here knows a model or steps an optimiser."""
