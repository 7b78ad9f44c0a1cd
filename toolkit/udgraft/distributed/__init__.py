"""Process groups, collective operations, launching and signal handling."""
