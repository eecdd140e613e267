"""Convert SmolLM2-135M-Instruct, let it write, and compare it with PyTorch's float32 and bfloat16.

Needs `torch` and `transformers`, and downloads 270 MB once. Pass another model's name or folder to try that.
"""

import copy
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilemma.torch

# Abraham Lincoln's Gettysburg Address (1863), which is in the public domain.
TEXT = (
    "Four score and seven years ago our fathers brought forth on this continent, a new nation, conceived in Liberty, "
    "and dedicated to the proposition that all men are created equal. Now we are engaged in a great civil war, testing "
    "whether that nation, or any nation so conceived and so dedicated, can long endure. We are met on a great "
    "battle-field of that war. We have come to dedicate a portion of that field, as a final resting place for those "
    "who here gave their lives that that nation might live. It is altogether fitting and proper that we should do "
    "this. But, in a larger sense, we can not dedicate, we can not consecrate, we can not hallow this ground. The "
    "brave men, living and dead, who struggled here, have consecrated it, far above our poor power to add or detract. "
    "The world will little note, nor long remember what we say here, but it can never forget what they did here. It is "
    "for us the living, rather, to be dedicated here to the unfinished work which they who fought here have thus far "
    "so nobly advanced. It is rather for us to be here dedicated to the great task remaining before us, that from "
    "these honored dead we take increased devotion to that cause for which they gave the last full measure of "
    "devotion, that we here highly resolve that these dead shall not have died in vain, that this nation, under God, "
    "shall have a new birth of freedom, and that government of the people, by the people, for the people, shall not "
    "perish from the earth."
)
PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 128, 16, 3


def converted(model, *format, **options):
    return tilemma.torch.convert(copy.deepcopy(model), *format, **options)


def dequantized(model, quantised):
    """A PyTorch model with the weights that `quantised` holds."""
    plain = copy.deepcopy(model)
    for name, layer in quantised.named_modules():
        if isinstance(layer, tilemma.torch.Linear):
            plain.get_submodule(name).weight = torch.nn.Parameter(layer.weight.clone())  # unties the output layer
    return plain


def weight_bytes(model):
    packed = {layer.packed for layer in model.modules() if isinstance(layer, tilemma.torch.Linear)}
    return sum(weight.nbytes for weight in (*model.parameters(), *packed))


@torch.inference_mode()
def perplexity(model, tokens):
    logits = model(tokens).logits[0, :-1].float()
    return torch.nn.functional.cross_entropy(logits, tokens[0, 1:]).exp().item()


@torch.inference_mode()
def speeds(model, prompt):
    """Tokens per second, reading the prompt and then writing."""
    start = time.perf_counter()
    step = model(prompt, logits_to_keep=1)
    read = time.perf_counter()
    for _ in range(NEW_TOKENS):
        step = model(step.logits.argmax(-1), past_key_values=step.past_key_values)
    return prompt.numel() / (read - start), NEW_TOKENS / (time.perf_counter() - read)


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    tokenizer = AutoTokenizer.from_pretrained(name)
    original = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    int8, int4 = converted(original, "int8", quantize_a="int8"), converted(original, "int4")
    models = {
        "PyTorch float32": original,
        "PyTorch bfloat16": AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16),
        "tilemma float32": converted(original),
        "tilemma int8, int8 inputs": int8,
        "tilemma int4": int4,
    }

    question = [{"role": "user", "content": "Why is the sky blue?"}]
    chat = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    answer = int8.generate(**chat, max_new_tokens=40, do_sample=False)[0, chat["input_ids"].shape[1] :]
    print(question[0]["content"], tokenizer.decode(answer, skip_special_tokens=True), "", sep="\n")

    tokens = tokenizer(TEXT, return_tensors="pt").input_ids
    # The models take turns, so that a busy moment does not count against only one.
    rounds = [[speeds(model, tokens[:, :PROMPT_TOKENS]) for model in models.values()] for _ in range(ROUNDS)]
    print(f"{'':26}{'perplexity':>12}{'weights, MB':>13}{'prefill, tok/s':>16}{'decode, tok/s':>15}")
    for (label, model), (prefill, decode) in zip(models.items(), torch.tensor(rounds).amax(0).tolist(), strict=True):
        print(
            f"{label:26}{perplexity(model, tokens):12.3f}{weight_bytes(model) / 1e6:13.0f}{prefill:16.0f}{decode:15.1f}"
        )
    print(f"{'PyTorch on int4 values':26}{perplexity(dequantized(original, int4), tokens):12.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
