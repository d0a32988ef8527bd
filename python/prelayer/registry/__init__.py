"""What is known of each model type, once, and how its config is read. Pure Python."""
