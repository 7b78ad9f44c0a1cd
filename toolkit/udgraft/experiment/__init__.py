"""Experiments: a recipe becomes a graph of stages, which run here or as SLURM jobs."""
