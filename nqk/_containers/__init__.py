"""The kinds of model file. Each has a folder with its reader, writer, options and policy."""
