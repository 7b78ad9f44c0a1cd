"""Scoring, significance tests and error analysis against gold annotation."""
