"""`decodability`: GPT-2 tells part-of-speech tasks apart once it has seen them, and LoRA changes only its layers."""

import copy
from types import SimpleNamespace

import pytest
import torch

import headscope
from headscope import tasks
from headscope.studies import run_decodability
from headscope.studies.decodability import Settings, make_family
from headscope.studies.lora import LoraSettings, answer_loss, with_adapters
from letters import letter_tokenizer
from tiny import tiny_model


def test_demonstrations_make_the_tasks_decodable_in_gpt2(gpt2, tmp_path):
    options = {"families": "pos", "parts": "adverb,preposition", "prompts": 10, "shots": 2, "most_shots": 2}
    results = run_decodability(tmp_path, model=gpt2, preset="tiny", **options)
    summary, curves = results["summary"], results["curves"]["pos"]
    assert summary["pos_decodability"] > 0.6
    assert curves["decodability"]["overall"][0][curves["best_layer"]] < summary["pos_chance"] + 0.15
    assert summary["pos_accuracy"] > max(curves["accuracy"]["overall"][0], summary["pos_negative_patch_accuracy"])
    assert results["figures"] == ["pos.png", "pos_patching.png"]


def test_fine_tuning_learns_and_leaves_the_model_alone(tmp_path):
    model, tokenizer = tiny_model("llama"), letter_tokenizer()
    before = copy.deepcopy(model)
    options = {"families": "bitwise", "shots": 2, "steps": 10, "learning_rate": 0.01}
    curves = run_decodability(tmp_path, model=model, tokenizer=tokenizer, preset="tiny", **options)["curves"]["bitwise"]
    assert repr(model) == repr(before)
    assert all(
        torch.equal(a, b) and a.requires_grad for a, b in zip(model.parameters(), before.parameters(), strict=True)
    )

    rules = ["AND", "OR", "null"]
    prompts = [example.prompt for rule in rules for example in tasks.bitwise(tokenizer, rule, 4, shots=2).examples]
    expected = headscope.layer_decodability(model, prompts, [rule for rule in rules for _ in range(4)], neighbours=3)
    assert curves["decodability"]["overall"][2] == pytest.approx(expected.overall.tolist())
    early, late = curves["tuned"]["early"], curves["tuned"]["late"]
    assert (early["layers"], late["layers"]) == ([0], [2])
    assert late["decodability"]["overall"][0][:2] == curves["decodability"]["overall"][2][:2]
    assert all(part["training"]["loss"][-1] < 0.8 * part["training"]["loss"][0] for part in (early, late))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_adapters_sit_on_the_chosen_layers_and_the_loss_on_the_answers(family):
    model, tokenizer = tiny_model(family), letter_tokenizer()
    batch = tasks.from_text(tokenizer, ["a b", "c d e f"], [" gh", " i"]).batch
    twin = with_adapters(model, [1], LoraSettings()).eval()
    assert answer_loss(twin, batch).item() == pytest.approx(model(**batch).loss.item(), abs=1e-5)
    assert twin.get_input_embeddings().weight.data_ptr() == model.get_input_embeddings().weight.data_ptr()
    trained = [name for name, weight in twin.named_parameters() if weight.requires_grad]
    assert len(trained) == {"gpt2": 8, "llama": 14}[family]
    assert all(".1." in name and "lora" in name for name in trained)


def test_too_few_sentences_are_refused_before_any_work(tmp_path):
    path = tmp_path / "one.conllu"
    path.write_text("\t".join(["1", "Go", "_", "VERB", *"______"]))
    with pytest.raises(ValueError, match="only 0 sentences"):
        run_decodability(tmp_path / "out", model=tiny_model("llama"), tokenizer=letter_tokenizer(), conllu_file=path)
    assert not list((tmp_path / "out").glob("checkpoints/*"))


def test_no_sentence_of_a_file_serves_both_tuning_and_testing(tmp_path):
    path = tmp_path / "a.conllu"
    rest = "\t_" * 6
    path.write_text("".join(f"1\tcat{n}x\t_\tNOUN{rest}\n2\truns\t_\tVERB{rest}\n\n" for n in range(12)))
    run = SimpleNamespace(tokenizer=letter_tokenizer())
    family = make_family("pos", Settings(parts=("noun", "verb"), conllu_file=path, tune=("pos",)), run)
    tested, tuned = (
        {example.answer for example in make("noun", 60, shots=0).examples}
        for make in (family.make, family.make_for_tuning)
    )
    assert (len(tested), len(tuned), len(tested | tuned)) == (6, 6, 12)
