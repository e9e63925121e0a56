"""One module per suite. Each has a `main(options)`, which every rank of its job runs."""
