"""`Sharded` arrays: their layouts, their arithmetic, and moving between whole and part."""
