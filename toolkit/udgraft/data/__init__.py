"""The data directory: its layout, its training sources, and downloading its contents."""
