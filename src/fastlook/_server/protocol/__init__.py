"""The OpenAI protocol: requests in, completions for the model, and answers out. No sockets here."""
