"""An advantage actor-critic agent for one action in (0, 1)."""

from __future__ import annotations

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Beta

from avalanche_isolation.allocation.environment import OBSERVED

_HIDDEN = 56  # Actor and critic then have 7,227 parameters; the source has about 7,000.
_EXPLORATION = 0.2  # The share of actions that are uniformly random, as in the source.
_DISCOUNT = 0.5  # A probe changes the next observation and not the next reward.
_ENTROPY = 0.001  # The entropy bonus is small, as the random actions already explore.
_LARGEST_LOG = 4.0  # Of the Beta's parameters, so that it cannot narrow to a point.
_INSIDE = 1e-4, 0.9999  # The Beta's density is 0 at either end.


def _network(outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(OBSERVED, _HIDDEN),
        nn.Tanh(),
        nn.Linear(_HIDDEN, _HIDDEN),
        nn.Tanh(),
        nn.Linear(_HIDDEN, outputs),
    )


class A2CAgent(nn.Module):
    """A Beta policy and a value function, updated after every step.

    One action in five is uniformly random. The policy gradient is that of the mixture,
    so those actions do not bias it. The discount is 0.5. An early exit counts as a time
    limit, so the last step bootstraps from the critic like any other.
    """

    def __init__(self, lr: float = 3e-3):
        super().__init__()
        self.actor, self.critic = _network(2), _network(1)
        self.optimizer = torch.optim.Adam(self.parameters(), lr, fused=True)

    def policy(self, observation: np.ndarray) -> Beta:
        """The distribution of the pruning rate, apart from random actions."""
        logs = self.actor(torch.as_tensor(observation)).clamp(max=_LARGEST_LOG)
        return Beta(1 + logs[0].exp(), 1 + logs[1].exp(), validate_args=False)

    def _value(self, observation: np.ndarray) -> Tensor:
        return self.critic(torch.as_tensor(observation))[0]

    def run_episode(self, env: gymnasium.Env[np.ndarray, np.ndarray]) -> None:
        """Act and learn until the episode ends."""
        observation, _ = env.reset()
        done = False
        while not done:
            with torch.enable_grad(), torch.autocast("cpu", enabled=False):
                policy, value = self.policy(observation), self._value(observation)
            explores = float(torch.rand(())) < _EXPLORATION
            action = (torch.rand(()) if explores else policy.sample()).clamp(*_INSIDE)
            observation, reward, ended, cut, _ = env.step(action.numpy()[None])
            done = ended or cut
            with torch.enable_grad(), torch.autocast("cpu", enabled=False):
                # The early exit is a time limit, so the last step has a future too.
                future = _DISCOUNT * self._value(observation).detach()
                advantage = float(reward) + future - value
                density = policy.log_prob(action).exp()
                mixture = (_EXPLORATION + (1 - _EXPLORATION) * density).log()
                loss = advantage.square() - mixture * advantage.detach()
                self.optimizer.zero_grad()
                (loss - _ENTROPY * policy.entropy()).backward()
            self.optimizer.step()
