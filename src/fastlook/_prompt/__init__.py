"""Messages and images to a Prompt; tokens back to text."""
