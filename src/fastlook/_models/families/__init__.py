"""A small file per family: its config, tensor names, image plan and projector."""
