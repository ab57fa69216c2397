"""Code that runs in the user's own process, which never imports Ray."""
