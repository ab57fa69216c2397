"""Each command from start to end: where `swift.ray` meets `swift.llm`."""
