"""From a call to the names that its entry and tags are stored under. No I/O."""
