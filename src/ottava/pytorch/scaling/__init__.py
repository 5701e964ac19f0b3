"""Which recipe and which delayed scales a call gets, and when those scales update."""
