"""The CPU back end: what src/native/cpu needs to know, and the calls to it."""
