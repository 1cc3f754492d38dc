"""Teaches a model to say digits: rollouts from the engine, policy-gradient steps with Transformers."""

import argparse

import torch
from transformers import AutoModelForCausalLM

from compiled_llm import CompiledLLM, SamplingParams

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--learning-rate", type=float, default=5e-5)
parser.add_argument("-O", dest="optimization_level", type=int)
args = parser.parse_args()

PROMPT, ROLLOUTS, TOKENS = "It happened in the year", 16, 16


def reward(text: str) -> float:
    return sum(character.isdigit() for character in text) / max(len(text), 1)


with CompiledLLM(
    args.model,
    optimization_level=args.optimization_level,
    # Rollouts come from the trainer's very weights. Without these two they are faster, from rounded ones.
    dtype="float32",
    weight_dtype="float32",
    gpu_memory_utilization=0.4,  # on a GPU, the trainer needs room beside the engine
) as llm:
    device = llm.config.device_config.device
    policy = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    optimizer = torch.optim.Adam(policy.parameters(), lr=args.learning_rate)
    compilations = llm.compile_report().compilations

    for step in range(args.steps):
        params = SamplingParams(n=ROLLOUTS, max_tokens=TOKENS, ignore_eos=True, seed=step * ROLLOUTS)
        (output,) = llm.generate(PROMPT, params, use_tqdm=False)
        rewards = torch.tensor([reward(rollout.text) for rollout in output.outputs], device=device)
        llm.sleep(level=2)  # the trainer gets the memory of the weights and the cache

        ids = torch.tensor(
            [output.prompt_token_ids + each.token_ids for each in output.outputs], device=device
        )
        logits = policy(ids[:, :-1], logits_to_keep=TOKENS).logits
        logprobs = logits.log_softmax(-1).gather(2, ids[:, -TOKENS:, None]).mean((1, 2))
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        (-advantages * logprobs).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

        llm.update_weights(policy.named_parameters())
        llm.wake_up()
        print(f"step {step}: reward {rewards.mean():.3f}, as in {output.outputs[0].text!r}")

    print(f"compilations since start-up: {llm.compile_report().compilations - compilations}")
