"""Annotation projection across translations: screening, word alignment and voting."""
