"""File I/O, output protection, locking, logging, HTTP and versioned file formats."""
