"""Tokenizes whole data sets into stores on disk, and caches them."""
