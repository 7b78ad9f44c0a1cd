"""Conversion of spreadsheets, Bibles, interlinear texts and dictionaries to a data directory."""
