"""Triangle meshes: taken from fields, and turned into distances for fields to learn."""
