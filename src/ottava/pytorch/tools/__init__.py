"""What acts on a whole model: converting, preparing, monitoring, exporting and checkpointing it."""
