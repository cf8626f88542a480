"""Reading configurations: from files into dicts, and from dicts into checked values."""
