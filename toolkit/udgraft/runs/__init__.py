"""The recipe schema, the recipe loader, and run records."""
