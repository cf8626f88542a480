"""tiny-cuda-nn's format for a model and its optimizer."""
