"""GRPO (Shao et al., 2024): a small transformer over characters learns to write numbers backwards, by rewards alone.

python -m fastrl_buffers.examples.grpo  # The evaluation return is the percentage of right replies.

One row is one reply. Its `obs` and `action` are text, and its `tokens` and their `log_prob` are ragged.
"""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torch import Tensor, nn

import fastrl_buffers as fb
from fastrl_buffers.examples._run import Run, parse

ENV = "Backwards-v0"
DIGITS, SHORTEST, LONGEST = "0123456789", 2, 8
END = len(DIGITS)  # The token that ends a prompt or a reply, and pads both.
SPAN = LONGEST + 1  # The most tokens in a prompt or a reply, with its END.
WIDTH, HEADS, LAYERS = 48, 4, 2
GROUP_SIZE, GROUPS = 8, 16  # The replies to one prompt, and the prompts in a rollout.
TOKENS_PER_BATCH = 384
LEARNING_RATE, CLIP, ENTROPY_BONUS = 3e-3, 0.2, 0.2  # The learning rate and the bonus fall to 0 over the run.


def new_prompt(rng: np.random.Generator) -> str:
    return "".join(DIGITS[digit] for digit in rng.integers(len(DIGITS), size=rng.integers(SHORTEST, LONGEST + 1)))


class Backwards(gym.Env[str, str]):
    """An episode is one prompt and one reply. The prompt written backwards pays 100.

    With `partial_credit`, any other reply is paid for the share of its characters that are in their right place.
    """

    def __init__(self, partial_credit: bool = True) -> None:
        self.observation_space = spaces.Text(LONGEST, min_length=SHORTEST, charset=DIGITS)
        self.action_space = spaces.Text(SPAN, min_length=0, charset=DIGITS)
        self._partial_credit = partial_credit

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[str, dict[str, Any]]:
        super().reset(seed=seed)
        self._prompt: str = options["prompt"] if options else new_prompt(self.np_random)
        return self._prompt, {}

    def step(self, action: str) -> tuple[str, float, bool, bool, dict[str, Any]]:
        answer = self._prompt[::-1]
        share = sum(map(str.__eq__, action, answer)) / max(len(action), len(answer))
        return self._prompt, 100.0 * (share if self._partial_credit else action == answer), True, False, {}


gym.register(ENV, lambda **options: Backwards(**options), disable_env_checker=True)


def encode(prompts: fb.Ragged) -> Tensor:
    """Returns tokens `[prompts, SPAN]`. They are padded on the left, so that all replies begin at one place."""
    rows = [[END] * (LONGEST - len(prompt)) + [*map(DIGITS.index, prompt), END] for prompt in prompts.tolist()]
    return torch.tensor(rows)


def decode(replies: fb.Ragged) -> list[str]:
    return ["".join(DIGITS[token] for token in reply.tolist() if token != END) for reply in replies.tolist()]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before_attention = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.after_attention = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, states: Tensor) -> Tensor:
        query, key, value = self.before_attention(states).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        states = states + self.after_attention(attended.transpose(1, 2).flatten(2))
        return states + self.mlp(states)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(END + 1, WIDTH)
        self.places = nn.Parameter(torch.randn(2 * SPAN, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, END + 1))

    def forward(self, tokens: Tensor) -> Tensor:
        """Takes prompts with the start of their replies. Returns the log-probabilities of each token of a reply."""
        states = self.blocks(self.embedding(tokens) + self.places[: tokens.shape[1]])
        return self.head(states[:, SPAN - 1 :]).log_softmax(2)

    def reply(self, prompts: fb.Ragged, greedy: bool = False) -> dict[str, Any]:
        """The policy. Whatever it returns besides `action` rides along in the rows."""
        tokens, log_probs = encode(prompts), []
        for _ in range(SPAN):
            choices = self(tokens)[:, -1]
            token = choices.argmax(1, keepdim=True) if greedy else choices.exp().multinomial(1)
            tokens = torch.cat([tokens, token], 1)
            log_probs.append(choices.gather(1, token))
        is_end = tokens[:, SPAN:] == END
        mask = is_end.cumsum(1) == is_end  # A reply goes up to its first END, and includes it.
        replies = fb.Ragged.from_padded(tokens[:, SPAN:], mask)
        log_prob = fb.Ragged.from_padded(torch.cat(log_probs, 1), mask)
        return {"action": decode(replies), "tokens": replies, "log_prob": log_prob}

    def best_reply(self, prompts: fb.Ragged) -> list[str]:
        return self.reply(prompts, greedy=True)["action"]


def loss(model: Transformer, batch: TensorDictBase, entropy_bonus: float) -> Tensor:
    """PPO's clipped objective for each token, with its reply's advantage. No reference model holds the policy back."""
    (tokens, mask), (old_log_prob, _) = batch["tokens"].padded(value=END), batch["log_prob"].padded()
    choices = model(torch.cat([encode(batch["obs"]), tokens[:, :-1]], 1))
    ratio = (choices.gather(2, tokens[..., None])[..., 0] - old_log_prob).exp()
    advantage = batch["advantage"][:, None]
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    entropy = -(choices.exp() * choices).sum(2)
    return -(gain + entropy_bonus * entropy)[mask].sum() / TOKENS_PER_BATCH  # A token weighs the same in any batch.


def main() -> None:
    args = parse(__doc__, actions=(spaces.Text,), env=ENV, steps=40_000, video=False, eval_episodes=1000)
    if args.env != ENV:
        raise SystemExit(f"--env must be {ENV}, since this example's tokens and prompts are that env's")
    model = Transformer()
    optimiser = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True)
    if args.eval_episodes:
        before = fb.evaluate(Backwards(partial_credit=False), model.best_reply, args.eval_episodes, seed=args.seed)
        print(f"evaluation return of the untrained model: {before['return'].mean():.1f}")

    def shared_prompt(env_id: int, episode_id: int) -> dict[str, str]:
        return {"prompt": new_prompt(np.random.default_rng([args.seed, env_id // GROUP_SIZE, episode_id]))}

    stepper = fb.GymStepper(
        ENV,
        model.reply,
        num_envs=GROUP_SIZE * GROUPS,
        seed=args.seed,
        max_steps=args.steps,
        reset_options=shared_prompt,
        resume="replay" if args.checkpoint else "restart",
    )
    run = Run(stepper, args)
    groups = fb.Groups(fb.Returns(run.stats, gamma=1), GROUP_SIZE, "obs", normalize=True, batch_size=GROUPS)
    pipe = fb.Minibatcher(groups, budget=("tokens", TOKENS_PER_BATCH), seed=args.seed)
    with run.resumable(pipe, model=model, optimiser=optimiser) as batches:
        for batch in batches:
            left = 1 - run.done
            optimiser.param_groups[0]["lr"] = LEARNING_RATE * left
            optimiser.zero_grad()
            loss(model, batch, ENTROPY_BONUS * left).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
            optimiser.step()
    run.finish(model.best_reply, Backwards(partial_credit=False))


if __name__ == "__main__":
    main()
