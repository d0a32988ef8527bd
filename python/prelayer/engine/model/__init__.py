"""What is done once for a model: loading, probing, fusion and warm-up."""
