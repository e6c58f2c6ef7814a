"""The kinds of core that matmuls are tuned for. `python -m benchmarks.fit_cycles` fits the weights again."""

from dataclasses import dataclass

from .machine import Machine


@dataclass(frozen=True, eq=False)
class Weights:
    """Cycles for each thing that cycles.py counts. A step is one depth of one tile.

    The defaults are a fit to the times of some 2,800 blockings of 140 products, on a Skylake server core.
    Those that are zero were not part of that fit.
    """

    bottleneck: float = 1  # each cycle for which a step keeps its busiest port, or waits for its own sums
    step: float = 0.085
    step_with_spilled_rows: float = 1.5  # the addresses of many irregular rows outgrow the registers
    step_missing_tlb_in_a: float = 1.7
    step_missing_tlb_in_b: float = 2
    step_in_crowded_sets: float = 3.2
    step_in_crowded_first_level: float = 0
    step_at_irregular_depth: float = 0
    # For each element of `a` that a step broadcasts, and each vector of `b` that it loads:
    broadcast: float = 0.58
    load: float = 1
    far_load: float = 0.3
    unaligned_load: float = 0.37
    crowded_load: float = 0  # in the sets of the first-level cache
    overflowing_load: float = 0.2  # for each time over that the blocks outgrow the second-level cache
    # For each pass over a tile:
    tile_call: float = 7.3
    vector_of_sums: float = 0.87  # to store one
    distant_vector_of_sums: float = 2  # to bring one back, in a block of several bands
    irregular_row: float = 18  # to find where one starts
    # For a tile of dot products:
    dots_call: float = 32
    dots_load: float = 1
    fold: float = 16  # to add up the lanes of one
    # For packing:
    pack_strip_of_a: float = 5.1  # one depth of a tile's rows
    pack_b_by_vectors: float = 0.43  # each element
    pack_b_by_transposing: float = 0.99
    pack_b_by_gathering: float = 2.2
    reading_b: float = 0  # each element, each time, whether it is packed or not
    # For bringing an operand that is not cached into the cache:
    fetch: float = 0.2  # each element
    stall_in_a: float = 0.29  # each element that a tile reads in place, where nothing has prefetched it
    stall_in_a_in_memory: float = 1.218
    stall_in_prefetched_a: float = 0  # likewise where tiles have, if each depth is in another line
    stall_in_b: float = 0.15
    stall_in_b_in_memory: float = 0.63
    start_of_a_run: float = 9.6  # of contiguous elements
    start_of_a_run_in_memory: float = 22
    # For the epilogue:
    gathered_sum: float = 3.1  # each sum, if the epilogue runs across the tiles' vectors
    start_of_a_stream: float = 52  # each row that it starts in each tensor, if those are not cached
    start_of_a_cut_stream: float = 0  # likewise, cached or not, if a block holds only a part of each row


@dataclass(frozen=True)
class Core:
    weights: Weights
    unrolled: int = 1  # depths in one turn of a tile's loop. Only a turn of several can afford to prefetch
    loop_panel: int = 64  # columns of a loop's packed weight that lie together: a tile's width
    loop_rows: int = 8  # the fewest that go through a loop on their own, reading all its weights


_SKYLAKE = Core(Weights())
# With AVX2 a step takes 6 cycles, of which the loop's own instructions would waste a tenth.
# These weights are a fit to 2,400 timings of 150 products, on two Zen 3 cores. Two kinds are set from
# the times of whole steps instead: irregular depths, and the stalls of operands that are not `in_memory`,
# which in the fit never leave the last cache.
_ZEN = Core(
    Weights(
        bottleneck=1,
        step=0.027,
        step_with_spilled_rows=1,
        step_missing_tlb_in_a=0.51,
        step_missing_tlb_in_b=0.33,
        step_in_crowded_sets=1.2,
        step_in_crowded_first_level=0.81,
        step_at_irregular_depth=0.5,
        broadcast=0.074,
        load=0.083,
        far_load=0.033,
        unaligned_load=0.29,
        crowded_load=0.25,
        overflowing_load=0.54,
        tile_call=4,
        vector_of_sums=0.68,
        distant_vector_of_sums=0.55,
        irregular_row=12,
        dots_call=29,
        dots_load=0.15,
        fold=10,
        pack_strip_of_a=2.4,
        pack_b_by_vectors=0.19,
        pack_b_by_transposing=0.47,
        pack_b_by_gathering=3.2,
        reading_b=0.19,
        fetch=0.097,
        stall_in_a=0.4,
        stall_in_a_in_memory=1.2,
        stall_in_prefetched_a=0.3,
        stall_in_b=0.39,
        stall_in_b_in_memory=0.39,
        start_of_a_run=4.6,
        start_of_a_run_in_memory=14,
        gathered_sum=2,
        start_of_a_stream=0,
        start_of_a_cut_stream=22,
    ),
    unrolled=4,
    loop_panel=16,
    loop_rows=16,
)


def core_of(machine: Machine | None) -> Core:
    return _ZEN if machine and machine.vector_bytes == 32 else _SKYLAKE
