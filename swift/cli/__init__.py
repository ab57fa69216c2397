"""The command line. It imports neither torch nor Ray until the flags are known to be good."""
