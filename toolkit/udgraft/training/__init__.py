"""Training: one `Trainer`, and its two tasks, parsing and masked language modelling."""
