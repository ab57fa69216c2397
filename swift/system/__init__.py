"""What any program needs of the operating system: atomic files, locks, child processes and free memory."""
