"""The processes of tensor parallelism, and the connection between them."""
