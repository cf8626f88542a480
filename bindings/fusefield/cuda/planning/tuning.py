"""The thresholds that were fitted to an H100. They choose among ways that are all correct.

Each was found by timing the ways on either side of it, on the cases that its comment names, which
are those of `benchmarks/run.py --sweep`.
"""

# Batches of `image` and `sdf`. Above this many samples, a kernel that lives on its L1 cache loses
# by starting early.
MAX_SAMPLES_TO_START_EARLY = 2**15

# Batches of `image`. Copying tables to shared memory pays from this many samples times levels on.
MIN_LOOKUPS_TO_STAGE = 2**20

# `image` with the shared memory of older GPUs. It also pays if only this share of a table
# fits, provided that no level is then left to another launch.
MIN_STAGED_SHARE = 0.5

# Table sizes of `sdf` and `proposal`. Levels are looked up together if they fill no more of L2.
CACHE_SHARE_OF_TABLES = 0.25

# `proposal`. From this many samples on, the fewest that were timed, a small network looks its grid
# up itself.
MIN_SAMPLES_FOR_ONE_KERNEL = 2**17

# Small batches of `image`. Each block of a scan visits every corner, and that of a coarse level
# adds most of them, so a scan pays up to this many corners times features.
MAX_SCAN_TERMS = 2**15

# Small batches of `sdf`. Up to this many samples, sorting the small levels too spares a launch,
# unless one has so few entries that too few blocks would share its contributions.
MAX_SAMPLES_TO_SORT_ALL = 2**14
MIN_SORTED_ENTRIES = 2**12

# Batches of `image` with the shared memory of older GPUs. From this many samples on, the fewest
# that were timed, summing a level in two halves beats sorting it.
MIN_SAMPLES_TO_HALVE = 2**15

# Depths of `mlp_64` and `oneblob_128`. How much longer a product takes when so few groups of warps
# hide each other's latencies.
SLOWDOWN_BY_GROUPS = {1: 1.8, 2: 1.12}

# `mlp_64` on older GPUs' code. Deltas in the place of activations cost barriers, which this many
# times the groups make up for.
MIN_GAIN_IN_GROUPS = 2

# Batches of `oneblob_128`. Rebuilding layers takes more launches and partial sums, which pays once
# it spares each multiprocessor this many bytes of stashes.
MIN_REBUILT_BYTES = 2**19

# By arithmetic, not by timing. RTX 30 cards sum in float32 at half speed, but have quick memory. So
# there only a layer with up to this many weights for each neuron is worth rebuilding.
MAX_WEIGHTS_TO_REBUILD_SLOWLY = 192

# `oneblob_128` with and without a skip connection. With wgmma, each round of a rebuilt layer's
# products waits as long as this many more weights for each neuron would take.
WAIT_IN_WEIGHTS = 80

# Depths of `mlp_64` and batches of `oneblob_128` on older GPUs' code. A forward pass takes two
# tiles at once from this many weights on, if each multiprocessor gets this many tiles.
MIN_WEIGHTS_TO_PAIR = 12_000
MIN_TILES_TO_PAIR = 12

# Depths of `mlp_64` and `oneblob_128`. The multiply-adds that take as long as a spilled byte, for
# each neuron of a layer's width, up to the width that keeps the tensor cores busy.
SPILL_COST_WITH_WGMMA = 1.35
SPILL_COST_WITH_MMA = 0.7
BUSY_WIDTH = 96
# The share of that which is left with wgmma, once two or more layers are rebuilt.
SPILL_SHARE_IF_REBUILT = 0.6
