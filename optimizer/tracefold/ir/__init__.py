"""The graph in memory, with questions about it and edits that keep it consistent."""
