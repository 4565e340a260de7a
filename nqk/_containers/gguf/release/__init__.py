"""What goes with GGUF files that are run or published: their names, a card and a Modelfile."""
