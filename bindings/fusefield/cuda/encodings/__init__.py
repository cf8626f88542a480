"""The launches of encodings."""
