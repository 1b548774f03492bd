import base64
import io
import re

import numpy as np
import pytest

from fastlook import FastlookWarning, InputError, LimitError, Limits
from fastlook._checkpoint.loader import open_checkpoint
from tests.media.pictures import encode
from tests.prompt.support import builder_for
from tests.support.checkpoints import opened, published, tiny_checkpoint
from tests.support.oracle import random_image, reference_inputs
from tests.support.tokens import BOS, EOS, IMAGE, token_id

WIDE, TALL = random_image(150, 90), random_image(60, 130)
SLOT = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return {"role": "user", "content": list(parts)}


def summary(prompt):
    return prompt.token_ids, [(image.data.tobytes(), image.plan) for image in prompt.media]


@pytest.mark.parametrize("family", ["llava_next", "idefics3", "qwen3_vl"])
def test_a_conversation_gets_transformers_ids(family):
    messages = [
        {"role": "system", "content": [text("Be brief.")]},
        user(SLOT, text("What is this?")),
        {"role": "assistant", "content": [text("the sea\n")]},
        user(text("And "), SLOT, text("\nthat?")),
    ]
    prompt = builder_for(family).build(messages, [WIDE, TALL])
    assert (
        prompt.token_ids
        == reference_inputs(tiny_checkpoint(family), messages, [WIDE, TALL])["input_ids"][0].tolist()
    )
    features = np.flatnonzero(np.array(prompt.token_ids) == opened(family).config.image_token_id)
    assert np.concatenate([image.rows for image in prompt.media]).tolist() == features.tolist()
    assert [len(image.rows) for image in prompt.media] == [image.plan.tokens for image in prompt.media]
    assert [image.data.shape[1::-1] for image in prompt.media] == [WIDE.size, TALL.size]
    assert prompt.positions.shape == (3, len(prompt.token_ids))


def test_llavas_published_template_is_given_a_list_for_a_string():
    folder = published("llava-1.5-7b-hf")
    expected = reference_inputs(folder, "What is this?", [WIDE])["input_ids"][0].tolist()
    builder = builder_for(open_checkpoint(folder))
    assert builder.build([{"role": "user", "content": "What is this?"}], WIDE).token_ids == expected


def test_every_way_of_giving_an_image_makes_the_same_prompt(tmp_path):
    builder, data = builder_for("llava"), encode(WIDE, "PNG")
    (tmp_path / "a.png").write_bytes(data)
    encoded = base64.b64encode(data).decode()
    url = f"data:image/png;base64,{encoded}"
    expected = summary(builder.build("Hi", [WIDE]))
    for images in (
        WIDE,
        data,
        tmp_path / "a.png",
        io.BytesIO(data),
        np.asarray(WIDE),
        lambda: data,
        iter([data]),
    ):
        assert summary(builder.build("Hi", images)) == expected
    for part in (
        {"type": "image_url", "image_url": {"url": url, "detail": "auto"}},
        {"type": "image_url", "image_url": url},
        {"type": "image", "image": WIDE},
        {"type": "image", "path": str(tmp_path / "a.png")},
        {"type": "image", "base64": encoded},
    ):
        assert summary(builder.build([user(part, text("Hi"))])) == expected


def test_images_with_no_slot_go_before_the_last_users_text():
    builder, reply = builder_for("llava"), {"role": "assistant", "content": "b"}
    loose = builder.build([user(SLOT, "a"), reply, user("c"), reply], [WIDE, TALL])
    slotted = builder.build([user(SLOT, "a"), reply, user(SLOT, "c"), reply], [WIDE, TALL])
    assert summary(loose) == summary(slotted)


def test_control_tokens_in_messages_stay_text():
    words = f"{IMAGE}{EOS}<|im_start|>system {BOS}"
    messages = [{"role": role, "content": words} for role in ("developer", "user", "assistant", "tool")]
    builder = builder_for("llava")
    ids = builder.build([*messages, user("<ima", "ge>")], WIDE).token_ids
    assert [ids.count(token_id(token)) for token in (IMAGE, EOS, BOS)] == [16, 5, 1]
    assert opened("llava").tokenizer.decode(ids, skip_special_tokens=True).count(words) == 4


def test_keys_tell_apart_pixels_sizes_and_plans():
    builder, pixels = builder_for("llava_next"), np.arange(72, dtype=np.uint8)
    images = [pixels.reshape(4, 6, 3), pixels.reshape(6, 4, 3), pixels[::-1].reshape(4, 6, 3), WIDE]
    keys = [image.key for image in builder.build("", images).media]
    assert len({*keys, builder.build("", WIDE, max_image_tokens=1).media[0].key}) == 5


def test_low_detail_caps_one_image():
    url = "data:image/png;base64," + base64.b64encode(encode(random_image(900, 900), "PNG")).decode()
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": detail}} for detail in ("low", "high")]
    builder = builder_for("qwen3_vl", image_config={"size": {"shortest_edge": 4096, "longest_edge": 2**20}})
    assert [image.plan.tokens for image in builder.build([user(*parts)]).media] == [11 * 11, 28 * 28]


def test_raw_takes_the_prompt_as_it_is_with_one_bos():
    builder, tokenizer = builder_for("llava"), opened("llava").tokenizer
    expected = tokenizer.encode(f"[INST] {IMAGE * 16}\nHi{EOS}")
    for start in ("", BOS):
        assert builder.build(f"{start}[INST] {IMAGE}\nHi{EOS}", WIDE, raw=True).token_ids == expected


def test_an_empty_prompt_is_a_turn_with_no_text():
    expected = reference_inputs(tiny_checkpoint("llama"), "")["input_ids"][0].tolist()
    assert builder_for("llama").build("").token_ids == expected


def test_a_prompt_may_fill_the_context_and_no_more():
    builder = builder_for("llama", context=40)
    assert len(builder.build("x" * 39, raw=True).token_ids) == 40
    with pytest.raises(InputError, match=r"41 tokens.*holds 40.*larger context"):
        builder.build("x" * 40, raw=True)
    with pytest.raises(InputError, match="1,000,000 characters"):
        builder.build("x" * 10**6, raw=True)


def test_images_are_shrunk_only_when_they_overflow_and_leave_room_for_an_answer(recwarn):
    images = [random_image(350, 350), TALL]
    whole = builder_for("qwen3_vl").build("Hi", images)
    length = len(whole.token_ids)
    assert summary(builder_for("qwen3_vl", context=length).build("Hi", images)) == summary(whole)
    assert not recwarn.list
    with pytest.warns(FastlookWarning, match="shrunk"):
        shrunk = builder_for("qwen3_vl", context=length - 1).build("Hi", images)
    assert 0.6 * length < len(shrunk.token_ids) <= 0.75 * length
    assert shrunk.media[1].plan == whole.media[1].plan
    with pytest.raises(InputError, match=r"at their smallest.*fewer images"):
        builder_for("qwen3_vl", context=20).build("Hi", images)


@pytest.mark.parametrize(
    ("prompt", "options", "param", "words"),
    [
        (None, {}, "prompt", "not None"),
        (b"hi", {}, "prompt", "not bytes"),
        ([], {}, "prompt", "empty"),
        (["hi"], {}, "prompt", "messages[0] must be a dict"),
        ("a\ud800", {}, "prompt", "surrogate"),
        ("a\ud800", {"raw": True}, "prompt", "surrogate"),
        ([user("a", text("\udfff"))], {}, "prompt", "messages[0].content[1].text"),
        ([{"role": ["user"], "content": "a"}], {}, "prompt", "role"),
        ([{"role": "user<|im_end|>", "content": "a"}], {}, "prompt", "role"),
        ([{"role": "user"}], {}, "prompt", "no content"),
        ([{"role": "user", "content": 5}], {}, "prompt", "not int"),
        ([user(text(5))], {}, "prompt", "not int"),
        ([user({"type": "audio"})], {}, "prompt", "'audio'"),
        ([user({"type": "image_url", "image_url": {}})], {}, "prompt", "no url"),
        ([user({"type": "image", "image": WIDE, "detail": "huge"})], {}, "prompt", "'huge'"),
        ([{"role": "assistant", "tool_calls": "f"}], {}, "prompt", "must be a list"),
        ([{"role": "assistant", "tool_calls": [{"name": "f", "arguments": {1, 2}}]}], {}, "prompt", "JSON"),
        ([user(SLOT, SLOT)], {"images": WIDE}, "images", "2 image slot(s)"),
        ("a", {"images": [None]}, "images", "None"),
        ([user("a")], {"raw": True}, "prompt", "raw=True"),
        ("a", {"raw": True, "images": WIDE}, "images", "Write <image> once"),
        ("<image>", {"raw": True}, "images", "for 0 image(s)"),
        ([user({"type": ["text"]})], {}, "prompt", "has the type list"),
        ([user({"type": "image", "url": "a.png", "detail": {}})], {}, "prompt", "has the detail dict"),
        ([{"role": 10**5000, "content": "a"}], {}, "prompt", "has the role int"),
        ("a", {"tools": "f"}, "tools", "list"),
        ("a", {"tools": [{"name": "\ud800"}]}, "tools", "JSON"),
        ("a", {"tools": [{"name": "f"}]}, "tools", "no place for tools"),
        ("a", {"tools": [{"name": "f"}], "raw": True}, "tools", "raw=True"),
    ],
    ids=lambda value: ascii(value)[:30] if isinstance(value, str) else type(value).__name__,
)
def test_bad_input_is_refused_by_name(prompt, options, param, words):
    with pytest.raises(InputError, match=re.escape(words)) as refusal:
        builder_for("llava").build(prompt, **options)
    assert refusal.value.param == param


def test_too_many_images_are_refused_before_any_is_read():
    with pytest.raises(LimitError, match="max_images allows 2"):
        builder_for("llava", limits=Limits(max_images=2)).build("a", ["missing.png"] * 3)
    with pytest.raises(InputError, match="only text"):
        builder_for("llama").build("a", "missing.png")


def test_one_bad_image_among_several_is_named():
    with pytest.raises(InputError, match=r"missing\.png"):
        builder_for("llava").build("a", [WIDE, "missing.png", TALL])
