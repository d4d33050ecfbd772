//! The forward pass.

use super::weights::{assert_applies, weight_plane};
use crate::bf16::Precision;
use crate::epilogue::{Destination, Epilogue};
use crate::gemm::{self, ROW_MULTIPLE};
use crate::matrix::{Matrix, SharedMatrix, WriteMode};
use crate::panels::{PanelMatrix, Panels};
use crate::parallel::{self, block, blocks, even_block};
use crate::planes::{PairedChannels, PlaneLayout, Unrounded, row_len};
use crate::scratch::with_scratch;
use crate::shape::ConvShape;
use crate::tiles::{Grid, positions};
use crate::transforms::Input;

/// Whether the weights stay in cache from one block of tiles to the next.
fn has_small_weights(shape: &ConvShape) -> bool {
    shape.inputs * shape.outputs <= 64 * 64
}

pub fn forward<const M: usize>(
    shape: &ConvShape,
    input: &[f32],
    packed: &[f32],
    precision: Precision,
    epilogue: Epilogue,
    output: &mut [f32],
) {
    assert_applies(shape);
    let ConvShape { inputs, outputs, .. } = *shape;
    let depth = row_len(inputs, precision);
    let weight_plane = weight_plane::<M>(packed, [depth, outputs]);
    let grid = Grid::<M>::new(shape);
    let input = Matrix::dense(input, grid.pixels(), inputs);
    let output = Destination::new(SharedMatrix::new(output, outputs), epilogue, WriteMode::Replace);
    let panels = Panels::new(outputs);
    // Few enough tiles to stay in cache, but enough to be worth reading weights that do not.
    let wanted_tiles = if has_small_weights(shape) { ROW_MULTIPLE } else { 3 * ROW_MULTIPLE };
    let block_tiles = even_block(grid.tiles(), wanted_tiles, panels.tile_rows());
    // Several blocks to a task where one would be too little work to hand to a thread.
    let task_tiles = block_tiles * (2048 / (inputs * outputs)).max(1);
    let tile_runs = grid.tiles().div_ceil(task_tiles);
    let column_runs = panels.split_for_threads(tile_runs);
    parallel::for_each(tile_runs * column_runs.len(), &|task| {
        let columns = &column_runs[task % column_runs.len()];
        let own_panels = panels.only(columns);
        let input_layout = PlaneLayout::new(block_tiles, depth);
        let output_layout = PlaneLayout::new(block_tiles, columns.len());
        let headroom = output_layout.headroom_before(input_layout, positions(M));
        with_scratch(headroom + positions(M) * input_layout.plane, |scratch| {
            for tiles in blocks(block(task / column_runs.len(), task_tiles, grid.tiles()), block_tiles) {
                let planes = &mut scratch[headroom..];
                match precision {
                    Precision::F32 => grid.transform::<Input<M>>(input, tiles.clone(), Unrounded(planes, input_layout)),
                    Precision::Bf16 => {
                        grid.transform::<Input<M>>(input, tiles.clone(), PairedChannels(planes, input_layout))
                    }
                }
                for position in 0..positions(M) {
                    let (used, unused) = scratch.split_at_mut(headroom + position * input_layout.plane);
                    gemm::multiply(
                        input_layout.matrix(unused, 0, [tiles.len(), depth]),
                        PanelMatrix::packed(
                            &packed[position * weight_plane + columns.start * depth..],
                            depth,
                            own_panels,
                        ),
                        output_layout.matrix_mut(used, position, [tiles.len(), columns.len()]),
                        WriteMode::Replace,
                        precision,
                    );
                }
                // SAFETY: two tasks have different tiles or different columns.
                unsafe { grid.write_output(scratch, output_layout, tiles, columns.clone(), &output) }
            }
        });
    });
}
