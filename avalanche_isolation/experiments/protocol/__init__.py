"""What a study asks for: its file, the names it may use, its cells. No PyTorch here.

Beside the settings of training, a protocol takes these. Each is off by default.

- ``matrix = "ends"``, in place of ``"full"``, saves time by measuring only what ACC and
  BWT need.
- ``curves = true`` also measures after every epoch.
- ``unknown_inputs = true`` also measures ``unknown_auroc``, for methods with a router.
- ``batch_statistics = true`` normalises each test batch by its own statistics, for
  ``adaptcl``, ``packnet-star`` and the baselines.
- ``rounds`` is how often the stream comes round, with each experience's samples shared
  out among the rounds.
- With ``online = true``, ``boundaries = true`` tells the methods where tasks end.
  ``blur`` is the number of samples that a change takes, and ``stray`` is the share of
  samples that turn up in another task.

The runner fills in a method's ``objective`` and ``shared_head`` from the stream. It
tells the number of tasks only to methods that require it, or where you write
``expected_tasks = "stream"``.
"""
