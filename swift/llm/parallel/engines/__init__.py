"""The ways to spread training over ranks, behind one interface."""
