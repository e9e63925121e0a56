"""`generate`, on weights in any layout."""
