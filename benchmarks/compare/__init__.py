"""The tree in turns with earlier code, each in a process of its own."""
