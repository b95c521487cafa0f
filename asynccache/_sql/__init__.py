"""What a statement reads and writes, as tags. No I/O."""
