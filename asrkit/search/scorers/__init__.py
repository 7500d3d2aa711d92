"""What the label-by-label search adds up."""
