"""The library's functions and results: one module for each command."""
