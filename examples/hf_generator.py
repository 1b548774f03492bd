"""A script for HQQ's HFGenerator, with only its import changed: python examples/hf_generator.py [MODEL]"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fastlook.compat import HFGenerator

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"

model = AutoModelForCausalLM.from_pretrained(name).to("cuda" if torch.cuda.is_available() else "cpu")
tokenizer = AutoTokenizer.from_pretrained(name)

generator = HFGenerator(model, tokenizer, max_new_tokens=40, compile="partial").warmup()
print(generator.generate("Why is the sky blue?")["output_text"])
