"""Other products' protocols. Each adapter translates, and calls the same lifecycle functions as the API."""
