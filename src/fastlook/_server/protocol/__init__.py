"""The OpenAI protocol: requests in, jobs for the model, and answers out. No sockets here."""
