"""The weights of a run alone, in few bytes, for use elsewhere."""
