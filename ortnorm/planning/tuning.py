"""Every constant that was chosen for speed, for each instruction set. Names that end in `_elements` count floats."""

from enum import Enum, auto
from typing import NamedTuple


class Isa(Enum):
    SSE2 = auto()
    AVX2 = auto()
    AVX512 = auto()
    NEON = auto()


class Tuning(NamedTuple):
    # Threads and memory.
    straggler_delay: float = 0.2  # How long after the others the last of many threads ends, in tasks.
    min_task_elements: int = 1 << 14  # Less work than this does not pay for waking a thread.
    max_prefetch_elements: int = 1 << 18  # What can be prefetched while as much is being written.
    cache_elements: int = 1 << 21  # What stays in cache between two passes of a thread.
    min_nontemporal_elements: int = 1 << 22  # An output this large gets non-temporal stores.
    input_prefetch_elements: int = 512  # The prefetch distance beside non-temporal stores.

    # The epilogue microkernel.
    min_aligned_row: int = 512  # A row this long aligns its stores.
    min_aligned_nontemporal_row: int = 2048  # The same for non-temporal stores.
    write_prefetch_elements: int = 512  # Another core may own the cache lines that are about to be written.
    aliasing_bytes: int = 256  # A load stalls on a non-temporal store this close, modulo the page size.
    min_period: int = 384  # Channels-last coefficients are repeated to at least this length.
    max_vector_period_channels: int = 128  # Up to this many channels, that period is a whole number of vectors.

    # Statistics.
    stream_count: int = 8  # Memory bandwidth is higher for several sequential streams than for one.
    float32_run_vectors: int = 16  # The vectors of each stream that are summed in float32 before a float64 addition.
    max_short_row: int = 2048  # A row this short uses neither streams nor float64.
    base_chunk_count: int = 16  # A reduction group has up to this many chunks of `min_task_elements`.
    large_chunk_tasks: int = 4  # It has more only if each is this many times that size.
    max_chunk_count: int = 256
    group_overhead_elements: int = 128  # The fixed cost of a reduction group.
    tiny_group_batch_size: int = 16  # Reduction groups no larger than that are processed this many at a time.
    max_tiny_group_elements: int = 32  # Channels-first groups no larger than this are transposed.
    min_prologue_elements: int = 2048  # Smaller samples are normalized before a convolution, and not within it.
    min_chunk_pixels: int = 128  # Merging a chunk's channels costs about as much as reducing one pixel.

    # Layer norm reduces a block of positions, and writes it while it is still in cache.
    row_block_elements: int = 1 << 12
    column_block_elements: int = 1 << 16
    min_block_columns: int = 64
    max_block_positions: int = 1024
    min_row_parallel_count: int = 16  # With fewer rows, the threads split each row.

    transpose_block_elements: int = 1 << 12

    max_propagates_nan: int = 0  # A hardware property: whether the vector maximum returns NaN for a NaN operand.
    has_int16_gemm: int = 0  # Whether the int16 microkernel is compiled.

    l1_way_elements: int = 1024  # Addresses this far apart compete for one set of L1.
    l1_usable_ways: int = 5
    l1_weight_vectors: int = 320  # The packed weights of NR panels that stay in L1 while the input streams past.
    gemm_block_vectors: int = 1 << 11  # The packed weights that the GEMM keeps in L2 while it runs over all rows.
    max_streaming_rows: int = 24  # So few rows stay in L1, while the weights stream past them once.
    max_single_pass_rows: int = 6
    weight_prefetch_elements: int = 512
    min_gemm_block_steps: int = 4  # A block with fewer steps of NR panels does not pay.

    # The longest float32 sums. Longer ones would add rounding error, which an output transform amplifies.
    max_direct_sum_length: int = 768
    max_transformed_sum_length: int = 256

    # Direct convolution. A row is a GEMM row: one window position, or one tile.
    direct_tile_panels: int = 32  # The panels of one GEMM tile.
    direct_weight_vectors: int = 1 << 14  # The tile has more panels if their weights fit in this.
    direct_input_elements: int = 49152  # The packed input of a block.
    min_direct_rows: int = 72
    max_accumulator_vectors: int = 2048

    # Convolutions that read their input in place.
    pointwise_chunk_channels: int = 512  # The input channels of one GEMM tile.
    min_prefetched_elements: int = 1 << 18  # A depthwise convolution prefetches an image this large.
    band_pixels: int = 108  # An inverted residual block computes about this many output pixels at a time.
    ring_elements: int = 65536  # The expanded input of a band and a chunk of channels.
    chunk_weight_elements: int = 65536  # The weights of both 1x1 layers for a chunk of channels.
    min_fused_pixels: int = 128  # With fewer pixels, the threads of a block split its weights instead.

    # Linear layers and attention.
    linear_tile_rows: int = 144
    linear_tile_columns: int = 192
    linear_chunk_channels: int = 512  # The input channels of one GEMM tile.
    attention_query_elements: int = 49152  # The queries of a block, which stay in L2 with their sums.
    attention_key_elements: int = 16384  # The keys that are packed together.
    attention_tile_rows: int = 24  # The queries whose scores stay in L1.
    max_unpacked_queries: int = 2  # So few queries do not pay for packing the keys and values.
    min_attention_task_cost: int = 20000  # In vector multiply-adds.

    # Winograd and FFT convolution.
    min_chunk_channels: int = 32
    max_chunk_channels: int = 128
    chunk_weight_vectors: int = 9216  # The transformed weights of one panel and one chunk.
    input_slab_elements: int = 1 << 14  # Inputs that are packed and then transformed together.
    output_slab_elements: int = 1 << 12  # Outputs that are transformed and then stored together.
    weight_slab_channels: int = 8  # Input channels whose weights are transformed together.
    prefetch_rows: int = 12
    tile_panel_multiple: int = 2  # The panels of one GEMM tile are a multiple of this.
    tile_weight_vectors: int = 1 << 12  # Their transformed weights should fit in this.
    max_tile_panels: int = 8
    transformed_input_elements: int = 5 << 19  # Those of a block, which should stay in the last-level cache.
    min_block_rows: int = 64
    max_block_rows: int = 256
    max_row_points: int = 1 << 13  # Rows times the width's points. More would cost memory and gain nothing.

    # Costs, in vector multiply-adds.
    min_costed_rows: int = 4  # Fewer rows take as long as this many.
    accumulator_cost: float = 4.0  # To initialize and store one.
    transform_cost: float = 5.5  # For each transformed vector, with the cheapest transform.
    weight_transform_cost: float = 1.5  # More for each transformed vector of weights.
    weight_gather_cost: float = 10.0  # For each packed vector that the weight transform reads.
    weight_fetch_cost: float = 4.0  # For each vector of weights that a task reads.
    input_packing_cost: float = 12.0  # For each input vector.
    group_pixel_cost: float = 45.0  # To read or write one group's channels of a pixel.
    range_check_cost: float = 5.0  # For each input pixel of a transformed convolution.
    input_row_cost: float = 400.0  # For each input row of a block.
    transform_setup_cost: float = 6000.0  # For each call with a transformed axis.
    parallel_region_cost: float = 30000.0  # To start the threads once more, and wait for them.
    thread_wakeup_cost: float = 12000.0  # To run a few short tasks on several threads.
    task_cost: float = 1500.0
    input_fetch_cost: float = 8.0  # For each input vector that a task reads in place.
    hidden_transfer_cost: float = 16.0  # More for each vector that another thread may have written.
    depthwise_tap_cost: float = 1.3  # For each tap of each output vector.
    indirect_tap_cost: float = 2.0  # More for each tap of each accumulator, if the GEMM reads the input in place.
    partial_store_cost: float = 30.0  # For each accumulator that has fewer channels than half a vector.
    indirect_pixel_cost: float = 10.0  # To find a pixel's window, and to move its sums.
    indirect_row_cost: float = 30.0  # For each row of a box.
    half_panel_cost: float = 0.7  # For 8 output channels, in panels.
    odd_panel_cost: float = 0.0  # More for a panel that does not fill the registers, in panels.


SSE2 = Tuning()
AVX2 = Tuning(has_int16_gemm=1)
# Multiply-adds take half the time, but memory is no faster. So all else costs more, and blocks must fit in L2.
AVX512 = Tuning(
    has_int16_gemm=1,
    transformed_input_elements=3 << 17,
    accumulator_cost=7.0,
    transform_cost=12.0,
    weight_transform_cost=3.0,
    weight_gather_cost=22.0,
    input_packing_cost=22.0,
    weight_fetch_cost=8.0,
    parallel_region_cost=60000.0,
    thread_wakeup_cost=24000.0,
    task_cost=3000.0,
    input_fetch_cost=16.0,
    half_panel_cost=1.0,
    odd_panel_cost=0.5,
)
NEON = Tuning(max_propagates_nan=1)

TUNINGS = {Isa.SSE2: SSE2, Isa.AVX2: AVX2, Isa.AVX512: AVX512, Isa.NEON: NEON}
