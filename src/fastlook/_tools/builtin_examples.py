"""Examples for an evaluation with no data: questions, and pictures that are drawn here."""

from PIL import Image, ImageDraw, ImageFont

from fastlook._tools.examples import DEFAULT_PROMPT, Example

_QUESTIONS = (
    "Explain why the sky is blue.",
    "Write a Python function that reverses the words of a sentence.",
    "A train covers 180 km in 2 hours. How far does it go in 5 hours? Show your steps.",
    "Write a short letter that thanks a neighbour for watering the plants.",
)


def builtin_examples(with_images: bool) -> list[Example]:
    examples = [Example("A built-in question", question) for question in _QUESTIONS]
    if not with_images:
        return examples
    pictures = (
        (_landscape(), DEFAULT_PROMPT),
        (_chart(), "Describe this chart and compare its bars."),
        (_receipt(), "Read out every line of this receipt."),
        (_shapes(), "Describe each shape, its colour and where it is."),
    )
    return [Example("A built-in picture", prompt, (image,)) for image, prompt in pictures] + examples


def _canvas(colour: str) -> tuple[Image.Image, ImageDraw.ImageDraw]:
    image = Image.new("RGB", (512, 384), colour)
    draw = ImageDraw.Draw(image)
    draw.font = ImageFont.load_default(28)
    return image, draw


def _landscape() -> Image.Image:
    image, draw = _canvas("skyblue")
    draw.rectangle((0, 280, 512, 384), "forestgreen")
    draw.ellipse((410, 30, 480, 100), "gold")
    draw.rectangle((80, 190, 240, 310), "wheat")
    draw.polygon([(60, 190), (160, 110), (260, 190)], "firebrick")
    draw.rectangle((140, 240, 180, 310), "saddlebrown")
    draw.rectangle((350, 220, 370, 310), "saddlebrown")
    draw.ellipse((310, 140, 410, 240), "darkgreen")
    return image


def _chart() -> Image.Image:
    image, draw = _canvas("white")
    draw.text((140, 15), "Rainfall in mm", "black")
    for place, (month, rain) in enumerate({"March": 48, "April": 75, "May": 31, "June": 12}.items()):
        left, top = 40 + 115 * place, 330 - 3 * rain
        draw.rectangle((left, top, left + 80, 330), "steelblue")
        draw.text((left + 22, top - 34), str(rain), "black")
        draw.text((left + 4, 338), month, "black")
    return image


def _receipt() -> Image.Image:
    image, draw = _canvas("ivory")
    draw.text((150, 25), "CORNER SHOP", "black")
    prices = {"Bread": "2.40", "Apples": "3.15", "Coffee": "7.90", "Milk": "1.25", "TOTAL": "14.70"}
    for place, (item, price) in enumerate(prices.items()):
        draw.text((70, 95 + 52 * place), item, "black")
        draw.text((360, 95 + 52 * place), price, "black")
    return image


def _shapes() -> Image.Image:
    image, draw = _canvas("white")
    draw.ellipse((50, 40, 180, 170), "red")
    draw.rectangle((320, 50, 440, 170), "blue")
    draw.polygon([(60, 340), (130, 220), (200, 340)], "green")
    draw.regular_polygon((380, 280, 70), 6, fill="orange")
    return image
