"""What transformers makes of the same checkpoint, prompt and images."""

import functools

import numpy as np
import torch
import transformers
from PIL import Image


@functools.cache
@torch.inference_mode(False)  # whoever asks first
def reference_model(folder, dtype=torch.float32):
    config = transformers.AutoConfig.from_pretrained(folder)
    sees = hasattr(config, "vision_config")
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(folder, dtype=dtype).eval()
    if config.model_type == "paddleocr_vl":  # transformers 5.17 aligns corners, unlike later ones
        model.model.visual.vision_model.embeddings.interpolation_align_corners = False
    return model


@functools.cache
def reference_processor(folder):
    """The processor with Pillow's resizing, or a text model's tokenizer."""
    if not hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config"):
        return transformers.AutoTokenizer.from_pretrained(folder)
    processor = transformers.AutoProcessor.from_pretrained(folder)
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    if type(processor).__name__ == "Gemma4UnifiedProcessor":  # which has no Pillow backend
        own = transformers.Gemma4ImageProcessorPil().aspect_ratio_preserving_resize
        resize = lambda image, **options: torch.from_numpy(own(image.numpy(), **options))  # noqa: E731
        processor.image_processor.aspect_ratio_preserving_resize = resize
    return processor


def reference_inputs(folder, prompt, images=None, **image_options):
    """The model's inputs. `prompt` is a question that follows the PIL `images`, or chat messages."""
    processor, images = reference_processor(folder), list(images or [])
    sees = hasattr(processor, "image_processor")
    if isinstance(prompt, str):
        parts = [{"type": "image"} for _ in images] + [{"type": "text", "text": prompt}]
        prompt = [{"role": "user", "content": parts if sees else prompt}]
    text = processor.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    bos = getattr(processor, "tokenizer", processor).bos_token
    options = {"images": [images], **image_options} if images else {}
    adds_bos = not (bos and text.startswith(bos))
    return dict(processor(text=[text], add_special_tokens=adds_bos, return_tensors="pt", **options))


def with_forced(inputs, forced):
    """The inputs followed by all but the last of `forced`, so that one pass predicts each of them."""
    fed = torch.tensor([forced[:-1]], dtype=torch.long, device=inputs["input_ids"].device)
    tails = {"input_ids": fed, "attention_mask": torch.ones_like(fed), "mm_token_type_ids": 0 * fed}
    tails["token_type_ids"] = 0 * fed
    return inputs | {
        name: torch.cat((inputs[name], tail), 1) for name, tail in tails.items() if name in inputs
    }


@torch.inference_mode()
def reference_logits(folder, prompt, images=None, *, forced, **image_options):
    """float32 [len(forced), vocab]: row i is the logits from which forced[i] is chosen, in one pass."""
    inputs = reference_inputs(folder, prompt, images, **image_options)
    return reference_model(folder)(**with_forced(inputs, forced)).logits[0, -len(forced) :].float()


@torch.inference_mode()
def reference_tokens(folder, prompt, images=None, *, max_tokens, **image_options):
    """The greedy answer's token ids, with its end token if it reaches one."""
    inputs = reference_inputs(folder, prompt, images, **image_options)
    output = reference_model(folder).generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
    return output[0, inputs["input_ids"].shape[1] :].tolist()


def random_image(width, height, seed=0):
    """Blocks of colour with noise on top: every tile differs, at any scale."""
    generator = np.random.default_rng([seed, width, height])
    blocks = Image.fromarray(generator.integers(0, 200, (9, 9, 3), dtype=np.uint8))
    coarse = np.asarray(blocks.resize((width, height), Image.Resampling.NEAREST))
    return Image.fromarray(coarse + generator.integers(0, 56, coarse.shape, dtype=np.uint8))
