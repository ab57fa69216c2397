"""Models that pool a text into a class, a score or a vector: their flags, and what is known of one."""
