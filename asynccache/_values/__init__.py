"""From a result to stored bytes and back. No I/O."""
