"""The neural parser: encoder, task heads, collation, prediction and serialization."""
