"""`swift export`: one module for each kind of result."""
