"""The CUDA back end: planners that turn specs into launches, and the means to run them."""
