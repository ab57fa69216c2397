"""Pure functions from the facts about all ranks to a verdict."""
