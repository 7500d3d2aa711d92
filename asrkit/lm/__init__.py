"""Language models and hotwords."""
