"""Tokenization, segmentation, analysis and filtering of raw text."""
