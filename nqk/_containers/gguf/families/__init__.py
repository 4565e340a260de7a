"""What loaders expect of each family of models. It knows names, and nothing of files."""
