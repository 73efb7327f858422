"""tasks.evaluate against each model's own forward on one sequence at a time."""

import pytest
import torch

import headscope
from headscope import tasks
from headscope.engine.decoding import continue_greedily
from headscope.engine.runner import Runner
from headscope.models.anatomy import anatomy_of
from headscope.studies.transformer import Shape, Transformer
from headscope.tasks import Example, Task
from letters import answer_log_probabilities, greedy, letter_tokenizer
from tiny import DECODERS, LAYERS, VOCAB, random_ids, tiny_model


def branching_task():
    """Prompts of many lengths over three ids, so that they part at every depth, some inside a window of 5."""
    examples = []
    for seed in range(12):
        prompt, options = random_ids(1 + seed % 7, seed=seed, distinct=2), random_ids(3, 3, seed=seed, distinct=3)
        answer, *rivals = (options[size, : size + 1].tolist() for size in ((seed + k) % 3 for k in range(3)))
        examples.append(Example(prompt.tolist(), answer, rivals))
    return Task("branches", examples, "choice")


def summed(model, prompt, option):
    return answer_log_probabilities(model, prompt, option)[range(len(option)), option].sum().item()


def check_choice(model, found, task):
    totals = torch.tensor([[summed(model, p, option) for option in (a, *rivals)] for p, a, rivals in task.examples])
    torch.testing.assert_close(found.probabilities.log(), totals[:, 0], atol=2e-4, rtol=0)
    assert found.correct.tolist() == (totals.argmax(1) == 0).tolist()


@pytest.mark.parametrize("family", DECODERS)
def test_options_are_compared_by_summed_log_probability(family):
    model, task = tiny_model(family), branching_task()
    check_choice(model, tasks.evaluate(model, task), task)


def test_a_module_of_ones_own_and_a_model_in_float64():
    torch.manual_seed(0)
    task = branching_task()
    for model in (Transformer(Shape(VOCAB, VOCAB, 16, 2, 2, 16)).eval(), tiny_model("llama").double()):
        found = tasks.evaluate(model, task)
        check_choice(model.float(), found, task)


def tokens_run(model, work):
    counts = []
    with model.model.layers[0].register_forward_hook(lambda _, args, out: counts.append(out.shape[:2].numel())):
        work()
    return sum(counts)


def test_a_shared_prefix_is_computed_once():
    model, prefix = tiny_model("llama"), random_ids(100).tolist()
    task = Task("shared", [Example([*prefix, query], [5, 6], [[7, 8]]) for query in range(20, 30)], "choice")
    check_choice(model, tasks.evaluate(model, task), task)
    assert tokens_run(model, lambda: tasks.evaluate(model, task)) == 100 + 10 * 3


def test_trees_too_large_for_one_row_are_split():
    model = tiny_model("gpt2")
    task = Task("wide", [Example([3, *row], [5], [[6]]) for row in random_ids(30, 60).tolist()], "choice")
    check_choice(model, tasks.evaluate(model, task), task)


def test_exact_match_and_token_accuracy_follow_greedy_decoding():
    model, prompts = tiny_model("gpt2"), random_ids(3, 6).tolist()
    answers = [greedy(model, prompt, 4) for prompt in prompts]
    answers[1][3] = (answers[1][3] + 1) % VOCAB
    examples = list(map(Example, prompts, answers))
    assert tasks.evaluate(model, Task("own", examples)).correct.tolist() == [1, 0, 1]
    found = tasks.evaluate(model, Task("own", examples, "tokens"))
    assert found.correct.tolist() == [1, 0.75, 1]
    expected = answer_log_probabilities(model, prompts[1], answers[1])[range(4), answers[1]].exp().mean()
    assert found.probabilities[1] == pytest.approx(expected.item(), rel=1e-4)


def test_a_tie_between_options_earns_chance():
    model = tiny_model("llama")
    torch.nn.init.zeros_(model.lm_head.weight)
    task = Task("tie", [Example([3, 4], [5], [[6], [7]])], "choice")
    assert tasks.evaluate(model, task).accuracy == pytest.approx(task.chance) == pytest.approx(1 / 3)


def test_states_come_from_the_same_pass():
    model, task = tiny_model("llama"), branching_task()
    expected = headscope.residual_states(model, task.prompts, layers=[2, 0])
    torch.testing.assert_close(tasks.evaluate(model, task, states=[2, 0]).states, expected, atol=1e-4, rtol=1e-4)
    assert tasks.evaluate(model, task, states=0).states.shape[0] == 1
    assert tasks.evaluate(model, task, states=True).states.shape[0] == LAYERS


@pytest.mark.parametrize("positions", [None, [0, 2]])
def test_an_enclosing_ablation_applies(positions):
    model, task = tiny_model("llama"), branching_task()[2:7]  # prompts of 3 tokens or more
    with headscope.ablate(model, [(0, 1), (1, 4)], positions=positions):
        check_choice(model, tasks.evaluate(model, task), task)


def test_a_patch_lands_on_the_prompt_and_not_on_the_answer():
    model, vector = tiny_model("gpt2"), torch.linspace(-9, 9, 48)
    task = Task("two", [Example([3, 4], [5, 6, 7]), Example([3, 4, 5], [6, 7])])  # the same tokens, cut differently
    with headscope.patch_task_vector(model, vector, 1):
        found = tasks.evaluate(model, task)
    for (prompt, answer, _), probability in zip(task.examples, found.probabilities, strict=True):
        with headscope.patch_task_vector(model, vector, 1, at=len(prompt) - 1):
            assert probability.log() == pytest.approx(summed(model, prompt, answer), abs=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "mistral", "gemma2", "opt", "bloom"])
def test_continuations_with_a_shared_cache_are_greedy(family):
    model, prefix = tiny_model(family), random_ids(7).tolist()
    prompts = [(*prefix, *random_ids(size, seed=size).tolist()) for size in (3, 0, 5, 1)]
    assert continue_greedily(Runner(anatomy_of(model)), prompts, 4, lambda _: False) == [
        greedy(model, p, 4) for p in prompts
    ]


def test_a_patch_lands_on_each_prompts_end_while_generating():
    model, vector = tiny_model("gpt2"), torch.linspace(-9, 9, 48)
    prompts = [(3, 4, 5), (3, 4, 6, 7, 8)]
    with headscope.patch_task_vector(model, vector, 1):
        written = continue_greedily(Runner(anatomy_of(model)), prompts, 3, lambda _: False)
    for prompt, mine in zip(prompts, written, strict=True):
        with headscope.patch_task_vector(model, vector, 1, at=len(prompt) - 1):
            assert mine == greedy(model, prompt, 3) != greedy(tiny_model("gpt2"), prompt, 3)


def test_generation_stops_where_the_positions_end():
    [written] = continue_greedily(Runner(anatomy_of(tiny_model("gpt2"))), [(3,) * 254], 10, lambda _: False)
    assert len(written) == 3  # the last needs no position of its own


def test_worked_problems_are_judged_by_their_final_number():
    tokenizer, model = letter_tokenizer(), tiny_model("llama")
    script = tokenizer(" so\n#### 1,200.0\nmore")["input_ids"]
    problems = [{"question": name, "answer": f"#### {number}"} for name, number in (("a", 1200), ("b", 120))]
    task = tasks.gsm8k(tokenizer, 2, problems=problems, shots=0)
    assert tasks.evaluate(model, task, max_new_tokens=1).accuracy == 0
    steps = iter([0, *script])  # the first pass is that of the shared prefix
    with model.lm_head.register_forward_hook(lambda _, args, out: out * 0 + torch.eye(VOCAB)[next(steps)]):
        found = tasks.evaluate(model, task, max_new_tokens=40)
    assert found.solutions == [" so\n#### 1,200.0\n"] * 2
    assert found.correct.tolist() == ["1200" in tokenizer.decode(example.answer) for example in task.examples]


def test_a_task_plugs_into_the_sweep_and_the_removal_curves():
    model, task = tiny_model("gpt2"), tasks.copying(VOCAB, 4, length=8)
    curves = headscope.removal_curves(model, task.batch, by=[(0, 1), (2, 3)], counts=[0, 2], seeds=1)
    with headscope.ablate(model, [(0, 1), (2, 3)]):
        loss = -sum(summed(model, prompt, answer) for prompt, answer, _ in task.examples) / (4 * 4)
    assert curves.top[1] == pytest.approx(loss, abs=1e-4)

    options = Task("own", [Example([3, 4], [5, 6], [[5, 7]]), Example([3], [8], [[9, 4], [10]])], "choice")
    first, second = answer_log_probabilities(model, [3, 4, 5], [0])[0], answer_log_probabilities(model, [3], [0])[0]
    margin = (first[6] - first[7] + second[8] - (second[9] + second[10]) / 2) / 2
    sweep = headscope.ablation_sweep(model, options.batch, metric=options.margin, heads=[(0, 0)])
    assert sweep.clean == pytest.approx(margin.item(), abs=1e-4)


def test_what_cannot_be_evaluated_is_refused():
    model = tiny_model("gpt2")
    with pytest.raises(ValueError, match=r"299 tokens.*256 positions"):
        tasks.evaluate(model, tasks.copying(VOCAB, 1, length=100))
    with pytest.raises(ValueError, match="outside the vocabulary"):
        tasks.evaluate(model, Task("own", [Example([3], [VOCAB])]))
    with pytest.raises(ValueError, match="does not predict next tokens"):
        tasks.evaluate(tiny_model("bert"), branching_task())
    with pytest.raises(TypeError, match="expected a Task"):
        tasks.evaluate(model, ["text"])


def test_a_patch_finds_the_prompts_end_in_a_labelled_batch():
    model = tiny_model("llama")
    task = Task("two", [Example((3, 4, 5), (6, 7)), Example((8, 9), (10,))])
    clean = tasks.evaluate(model, task).probabilities
    with headscope.patch_task_vector(model, torch.linspace(-9, 9, model.config.hidden_size), 1):
        patched = tasks.evaluate(model, task).probabilities
        losses = headscope.evaluate(model, task.batch)
        assert headscope.ablation_sweep(model, task.batch, heads=["2.0"]).clean == pytest.approx(losses.nanmean())
    torch.testing.assert_close(losses.nansum(1), -patched.log())
    assert not torch.allclose(patched, clean, rtol=0.01)


def test_a_task_of_another_tokenizer_is_refused(gpt2):
    ours, other = tasks.ioi("distilbert/distilgpt2", 2), tasks.ioi(letter_tokenizer(), 2)
    assert tasks.evaluate(gpt2, ours).accuracy == 1
    with pytest.raises(ValueError, match="another tokenizer"):
        tasks.evaluate(gpt2, other)
    with pytest.raises(ValueError, match="another tokenizer"):
        ours + other


@pytest.mark.parametrize("in_place", [False, True])
def test_a_hook_that_edits_a_column_sees_each_line_whole(in_place):
    def edit(_, args, output):
        if not in_place:
            return output.index_fill(1, torch.tensor([3]), 1.0)
        output[:, 3] = 1.0

    model, prompts = tiny_model("llama"), [(3, 4, 5, 6, 7), (3, 4, 8, 9, 7)]
    model.model.layers[0].register_forward_hook(edit)
    found = tasks.evaluate(model, tasks.Task("own", [tasks.Example(prompt, (5,)) for prompt in prompts], "exact"))
    with torch.no_grad():
        torch.testing.assert_close(found.probabilities, model(torch.tensor(prompts)).logits[:, -1].softmax(1)[:, 5])
