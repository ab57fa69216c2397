"""Code that runs in the controller: the child process that is Ray's driver, places ranks and runs the guard."""
