"""What goes through the pipeline, and what a pass is."""
