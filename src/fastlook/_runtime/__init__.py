"""What lives on the device: the KV cache, step inputs, graphs and sampling."""
