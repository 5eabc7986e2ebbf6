"""The passes, in their order."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

from convsmith.graph.ir import Graph
from convsmith.graph.passes.activations import simplify_activations
from convsmith.graph.passes.batch_norms import fold_batch_norms
from convsmith.graph.passes.bridges import fuse_bridges
from convsmith.graph.passes.chains import fuse_chains
from convsmith.graph.passes.concats import place_concats, rejoin_splits
from convsmith.graph.passes.dequantisers import fuse_dequantisers
from convsmith.graph.passes.divisions import simplify_divisions
from convsmith.graph.passes.epilogues import fuse_epilogues
from convsmith.graph.passes.hoisting import hoist_arithmetic
from convsmith.graph.passes.layouts import choose_layouts
from convsmith.graph.passes.odd_channels import pad_odd_channels
from convsmith.graph.passes.packing import pack_constants
from convsmith.graph.passes.pads import fold_pads, spell_out_zero_points
from convsmith.graph.passes.pitches import pad_pitches
from convsmith.graph.passes.projections import merge_projections
from convsmith.graph.passes.quantising import Ranges, quantise_layers
from convsmith.graph.passes.recomputation import defer_to_readers, recompute, skip_casts
from convsmith.graph.passes.repeats import drop_repeats
from convsmith.graph.passes.residuals import activate_residuals
from convsmith.graph.passes.scales import fold_scales
from convsmith.graph.passes.shortcuts import merge_shortcuts
from convsmith.graph.passes.siblings import fuse_siblings
from convsmith.graph.passes.small_filters import rescale_small_filters
from convsmith.graph.passes.types import choose_types
from convsmith.graph.passes.upsampling import fold_upsampling
from convsmith.graph.problems import Advisor
from convsmith.spec.dtype import EIGHT_BIT, DType
from convsmith.spec.tensor import TensorSpec


def passes(
    dtype: DType | None,
    kept: Collection[str],
    outputs: Sequence[tuple[str, TensorSpec]],
    advisor: Advisor | None,
    precision: str = "full",
    ranges: Ranges | None = None,
    restructures: bool = True,
    trains: bool = False,
) -> list[Callable[[Graph], None]]:
    """Types, quantising, rescaling, packing and layouts are needed; the rest only gain speed.

    Unless it `restructures`, every stored value is one that calibration can find a range for.
    """
    quantising: list[Callable[[Graph], None]] = []
    if dtype and dtype in EIGHT_BIT:  # what it leaves in float keeps the model's types
        quantise = partial(quantise_layers, dtype=dtype, ranges=ranges or {}, kept=kept)
        dtype, quantising = None, [quantise, fuse_dequantisers, fuse_epilogues, fuse_chains]
    # Reductions are fused last, so that they take no arithmetic that a convolution's epilogue could do for free.
    pointwise_chains = partial(fuse_chains, with_reductions=False)
    restructuring: list[Callable[[Graph], None]] = [
        drop_repeats,
        hoist_arithmetic,
        fuse_epilogues,
        simplify_divisions,
        activate_residuals,
        merge_projections,
        partial(fold_upsampling, advisor=advisor),
    ]
    return [
        fold_pads,
        rejoin_splits,
        partial(choose_types, dtype=dtype, precision=precision, kept=kept, outputs=outputs),
        *((skip_casts, recompute) if trains else ()),
        fuse_dequantisers,
        fuse_epilogues,  # first one step at a time, so that two branches of a sum each keep their own batch norm
        pointwise_chains,
        hoist_arithmetic,
        pointwise_chains,
        fuse_epilogues,
        fuse_chains,
        simplify_activations,
        fold_batch_norms,
        merge_shortcuts,
        fold_batch_norms,  # the two biases of a merged shortcut
        *quantising,
        *(restructuring if restructures else ()),
        *([defer_to_readers] if trains else ()),
        fold_scales,
        rescale_small_filters,
        *([partial(pad_odd_channels, advisor=advisor)] if restructures else ()),
        pack_constants,
        partial(choose_layouts, advisor=advisor, trains=trains),
        partial(spell_out_zero_points, advisor=advisor),
        partial(fuse_bridges, advisor=advisor),
        place_concats,
        *([pad_pitches] if advisor else ()),
        partial(fuse_siblings, trains=trains),
    ]
