"""Every option, and how keywords, flags and files become a resolved config."""
