"""Posed pictures: their files, where their scene lies, and a path around it."""
