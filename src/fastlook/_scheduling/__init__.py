"""Queues, pages and the prefix index. Plain Python, no torch."""
