"""Networks of any shape and precision, with one matrix product for each layer."""
