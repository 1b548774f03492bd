"""The reference operations through `torch.compile(fullgraph=True)`, a layer at a time."""
