"""The report of an experiment: an HTML page, with its tables and figures as separate files."""
