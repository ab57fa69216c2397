"""Code that runs in a rank's process."""
