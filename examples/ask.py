"""Streams an answer about a photo: python examples/ask.py [MODEL]"""

import sys
from pathlib import Path

import fastlook

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolVLM-256M-Instruct"
photo = Path(__file__).with_name("photo.jpg")

with fastlook.load(name) as model, model.stream("What is in this photo?", photo, max_tokens=40) as stream:
    for piece in stream:
        print(piece, end="", flush=True)
    print()
