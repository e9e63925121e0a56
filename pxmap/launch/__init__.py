"""Starting ranks: their environment, the launcher, and what runs in each before the script."""
