"""Routers: they choose a sample's task where no label does.

Without a frozen base, :class:`ClassStatistics` reads these features of the inputs:

- Of images of up to four channels, the responses to 5x5 filters that come from drawn
  shapes, at 32x32 pixels or less, and the features of :class:`InputStatistics`.
- Of token ids, which tokens occur, hashed and without the padding.
- Of float sequences, the means over eight spans, and the spreads.
- Of signals, which are the inputs of a network whose first layer is a ``Conv1d``, the
  same and the energy in 32 bands.
- Of other floats, the numbers, projected at random to at most 256.
- Of a tuple or dict, those of ``input_ids``, ``pixel_values`` or its first input.

NaN inputs count as 0, and samples a thousand times larger than the median are left out
of the fit. A sample's familiarity falls when it is far from every class, or hardly
nearer to any class than to the task's centre. In a task that grows, it comes from the
cosine to the nearest class.

Training warns if one of the 16 newest subnetworks would take 30% of an experience's
samples and answers them much worse. It needs 64 samples to tell.
"""

from avalanche_isolation.routing.base import Network, Router
from avalanche_isolation.routing.classes import ClassStatistics
from avalanche_isolation.routing.statistics import InputStatistics

__all__ = ["ClassStatistics", "InputStatistics", "Network", "Router"]
