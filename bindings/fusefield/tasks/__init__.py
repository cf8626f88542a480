"""Whole jobs, from files to files, built on the modules and the Trainer."""
