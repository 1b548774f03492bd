"""Speeds up a model that transformers has loaded: python examples/from_transformers.py [MODEL]"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import fastlook

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolVLM-256M-Instruct"
photo = Path(__file__).with_name("photo.jpg")

model = AutoModelForImageTextToText.from_pretrained(name).to("cuda" if torch.cuda.is_available() else "cpu")
processor = AutoProcessor.from_pretrained(name)

with fastlook.from_transformers(model, processor) as fast:
    print(fast.generate("What is in this photo?", photo, max_tokens=40))
