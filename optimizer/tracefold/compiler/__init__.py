"""From a source model, through the passes and verification, to output files."""
