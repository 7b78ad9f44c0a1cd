"""CoNLL-U data: reading, validation, language identities, UD releases and transformations."""
