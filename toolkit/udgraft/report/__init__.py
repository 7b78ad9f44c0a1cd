"""Tables, tree diagrams, plots and HTML reports."""
