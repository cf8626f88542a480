"""Ways to find the samples of a ray that matter."""
