import pytest
import torch
import transformers

from fastlook import GraphRunner, InputError
from tests.support.checkpoints import tiny_checkpoint

gpu = pytest.mark.gpu


class Accumulator(torch.nn.Module):
    """Writes a row of a cache at a position that it advances itself."""

    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 8)
        self.register_buffer("position", torch.zeros(1, dtype=torch.long))
        self.python_calls = 0

    def forward(self, inputs, cache, *, negate=False):
        self.python_calls += 1
        row = self.linear(inputs["x"] + inputs["more"][0]).sum(0, keepdim=True)
        cache.index_copy_(0, self.position, -row if negate else row)
        self.position += 1
        return {"total": cache.sum(0), "rows": (row, None)}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_results_and_state_match_eager_calls(device):
    eager, graphed = Accumulator().to(device), Accumulator().to(device)
    graphed.load_state_dict(eager.state_dict())
    runner, caches, results = GraphRunner(graphed, static=["cache"]), torch.zeros(2, 30, 8, device=device), []
    for call in range(24):
        x, more = torch.randn(2, 1 + call % 2, 8, device=device)
        with torch.no_grad():
            expected = eager({"x": x, "more": [more]}, caches[0], negate=call % 3 == 0)
        results.append((runner({"x": x, "more": [more]}, caches[1], negate=call % 3 == 0), expected))
    for actual, expected in results:  # checked last, so an overwritten result would show
        torch.testing.assert_close(actual["total"], expected["total"])
        torch.testing.assert_close(actual["rows"][0], expected["rows"][0])
    torch.testing.assert_close(caches[1], caches[0])
    assert graphed.position.item() == 24
    assert graphed.python_calls == (8 if device == "cuda" else 24)  # four graphs, each run once and captured


@gpu
def test_changes_to_a_copied_argument_reach_the_caller():
    runner, count = GraphRunner(lambda x: x.add_(1) * 2), torch.zeros(1, device="cuda")
    with torch.inference_mode():
        assert [runner(count).item() for _ in range(3)] == [2, 4, 6]
    assert (runner(count).item(), count.item()) == (8, 4)


@gpu
def test_graphs_are_bounded_and_outputs_can_be_left_in_place():
    runner = GraphRunner(lambda x, by: x * by, max_graphs=2, copy_outputs=False)
    x = torch.ones(3, device="cuda")
    assert [runner(x, by).sum().item() for by in (1, 2, 3, 3, 1, 1)] == [3, 6, 9, 9, 3, 3]
    assert len(runner._graphs) == 2
    assert runner(x, 1).data_ptr() == runner(2 * x, 1).data_ptr()


@gpu
@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda x: x * x.sum().item(), "value on the host"),
        (lambda x: x[x > 0], "depends on the data"),
        (lambda x: x.nonzero(), "depends on the data"),
        (lambda x: x.cpu().cuda(), "between the host and the GPU"),
    ],
)
def test_code_that_cannot_be_captured_is_told_why(step, reason):
    x = torch.ones(3, device="cuda")
    with pytest.raises(InputError, match=reason):
        GraphRunner(step)(x)
    runner = GraphRunner(lambda x: x + torch.rand_like(x).floor())
    assert [runner(x).sum().item() for _ in range(2)] == [3, 3]


@gpu
def test_an_object_must_be_marked_static():
    with pytest.raises(InputError, match="static="):
        GraphRunner(lambda x, _: x + 1)(torch.ones(1, device="cuda"), object())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_an_unmodified_transformers_decoder(device):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_checkpoint("llama")).to(device)
    tokens = torch.randint(0, 250, (1, 30), device=device)
    cache = transformers.StaticCache(config=model.config, max_cache_len=64)
    step = GraphRunner(model, static=["past_key_values"])
    with torch.no_grad():
        expected = model(tokens).logits[0, 10:]
        model(tokens[:, :10], past_key_values=cache)
    actual = [step(tokens[:, i : i + 1], past_key_values=cache).logits[0] for i in range(10, 30)]
    torch.testing.assert_close(torch.cat(actual), expected, atol=1e-3, rtol=0)
