"""Plans for attention to a set of latents."""
