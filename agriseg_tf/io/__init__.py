"""File system primitives: atomic writes, output directories, locks, JSON and CSV."""
