"""Generation of synthetic trees from weighted arc scores."""
