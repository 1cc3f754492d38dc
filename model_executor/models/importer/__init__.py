"""Makes a recipe from a Transformers model. Only a start that has no stored recipe imports this."""
