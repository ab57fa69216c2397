"""`swift infer` and `swift deploy`."""
