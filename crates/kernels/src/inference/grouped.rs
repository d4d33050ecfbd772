//! A 3×3 convolution in narrow groups, as RegNet and ResNeXt have, by Winograd's F(4×4) in f32.
//!
//! A *bundle* of groups is transformed together, so one group need not be whole vectors.

use std::ops::Range;

use super::geometry::{Convolution, items_in};
use crate::arena::LINE;
use crate::bf16::Precision;
use crate::buffer::Buffer;
use crate::epilogue::{Destination, Epilogue};
use crate::gemm::{self, ROW_MULTIPLE};
use crate::lookahead::PrefetchList;
use crate::matrix::{Matrix, MatrixMut, SharedMatrix, WriteMode};
use crate::panels::{PanelMatrix, Panels};
use crate::parallel::{self, block, blocks, even_block};
use crate::planes::{PlaneLayout, Unrounded};
use crate::scratch::with_scratch;
use crate::shape::{ConvShape, len_of};
use crate::tiles::{Grid, MAX_CHANNELS, positions, transform_planes};
use crate::transforms::{Input, Weights};
use crate::{simd, winograd};

const SIDE: usize = 4;
const POSITIONS: usize = positions(SIDE);
/// A smaller map wastes too much of its tiles.
const FEWEST_PIXELS: usize = 2 * SIDE - 1;

pub struct GroupedWinograd {
    conv: Convolution,
    /// The channels of each. The last may overlap the one before.
    bundles: Vec<Range<usize>>,
    /// As `[bundle, position, group, panel, input, width]`.
    weights: Buffer,
    bias: Vec<f32>,
}

fn as_one_group(conv: &Convolution, images: usize) -> Option<ConvShape> {
    Convolution { groups: 1, ..*conv }.as_square(images)
}

/// The fewest channels that are whole groups and whole vectors.
fn bundle_len(conv: &Convolution) -> Option<usize> {
    (1..=conv.groups).map(|groups| groups * conv.inputs / conv.groups).find(|len| len.is_multiple_of(LINE))
}

impl GroupedWinograd {
    pub fn pays(conv: &Convolution) -> bool {
        conv.groups > 1
            && conv.inputs == conv.outputs
            && conv.inputs <= MAX_CHANNELS
            && conv.pixels.iter().all(|&side| side >= FEWEST_PIXELS)
            && as_one_group(conv, 1).is_some_and(|shape| shape.window == winograd::WINDOW)
            && bundle_len(conv).is_some()
    }

    /// Panics unless it [pays](Self::pays).
    pub fn pack(conv: &Convolution, weights: &[f32], bias: &[f32]) -> Self {
        assert!(Self::pays(conv), "the convolution is of another kind");
        let (channels, width, len) = (conv.outputs, conv.outputs / conv.groups, bundle_len(conv).unwrap_or(LINE));
        let bundles = Vec::from_iter(blocks(0..channels, len).map(|bundle| bundle.end - len..bundle.end));
        let panels = Panels::new(width);
        let group_len = width * panels.columns();
        let mut packed = Buffer::new(len_of([bundles.len(), POSITIONS, len / width, group_len]));
        packed.fill(0.0);
        let mut transformed = Buffer::new(len_of([POSITIONS, width, len]));
        for (bundle, packed) in bundles.iter().zip(packed.chunks_mut(POSITIONS * len / width * group_len)) {
            for input in 0..width {
                let taps = Matrix::new(
                    &weights[input * channels + bundle.start..],
                    conv.depth() / width,
                    len,
                    width * channels,
                );
                let to = MatrixMut::new(&mut transformed[input * len..], POSITIONS, len, width * len);
                transform_planes::<Weights<SIDE>>(taps, to);
            }
            let groups =
                transformed.chunks(width * len).flat_map(|plane| (0..len).step_by(width).map(|first| &plane[first..]));
            for (group, packed) in groups.zip(packed.chunks_mut(group_len)) {
                for (columns, panel) in blocks(0..width, panels.width()).zip(packed.chunks_mut(width * panels.width()))
                {
                    let mut target = MatrixMut::new(panel, width, columns.len(), panels.width());
                    target.write(Matrix::new(&group[columns.start..], width, columns.len(), len), WriteMode::Replace);
                }
            }
        }
        Self { conv: *conv, bundles, weights: packed, bias: bias.to_vec() }
    }

    pub fn run(&self, input: &[f32], residual: Option<&[f32]>, relu: bool) -> Buffer {
        let (channels, width, len) = (self.conv.outputs, self.conv.outputs / self.conv.groups, self.bundles[0].len());
        let shape = as_one_group(&self.conv, items_in(input, self.conv.input_len())).expect("the window is square");
        let grid = Grid::<SIDE>::new(&shape);
        let input = Matrix::dense(input, grid.pixels(), channels);
        let mut output = Buffer::new(shape.output_len());
        let epilogue = Epilogue { bias: Some(&self.bias), residual, relu };
        let destination = Destination::new(SharedMatrix::new(&mut output, channels), epilogue, WriteMode::Replace);
        let panels = Panels::new(width);
        let block_tiles = even_block(grid.tiles(), 2 * ROW_MULTIPLE, panels.tile_rows());
        let input_layout = PlaneLayout::new(block_tiles, len);
        // A group's products are whole vectors. The next group's overwrite what is too much.
        let output_layout = PlaneLayout::new(block_tiles, (len + panels.columns() - width).next_multiple_of(LINE));
        let headroom = output_layout.headroom_before(input_layout, POSITIONS);
        let bundle_weights = self.weights.len() / self.bundles.len();
        parallel::for_each(grid.tiles().div_ceil(block_tiles), &|task| {
            let tiles = block(task, block_tiles, grid.tiles());
            with_scratch(headroom + POSITIONS * input_layout.plane, |scratch| {
                for (number, bundle) in self.bundles.iter().enumerate() {
                    let (weights, later) = self.weights[number * bundle_weights..].split_at(bundle_weights);
                    let mut prefetch = PrefetchList::NOTHING;
                    prefetch.push(&later[..bundle_weights.min(later.len())]);
                    prefetch.fetch_during(tiles.len() * bundle_weights / simd::lanes());
                    let mut weights = weights.chunks(width * panels.columns());
                    let planes = Unrounded(&mut scratch[headroom..], input_layout);
                    grid.transform::<Input<SIDE>>(input.block(0..grid.pixels(), bundle.clone()), tiles.clone(), planes);
                    for position in 0..POSITIONS {
                        let (used, unused) = scratch.split_at_mut(headroom + position * input_layout.plane);
                        for (first, weights) in (0..len).step_by(width).zip(&mut weights) {
                            gemm::multiply(
                                input_layout.matrix(&unused[first..], 0, [tiles.len(), width]),
                                PanelMatrix::packed(weights, width, panels),
                                output_layout.matrix_mut(&mut used[first..], position, [tiles.len(), panels.columns()]),
                                WriteMode::Replace,
                                Precision::F32,
                            );
                        }
                    }
                    // SAFETY: two tasks have different tiles.
                    unsafe { grid.write_output(scratch, output_layout, tiles.clone(), bundle.clone(), &destination) }
                }
            });
        });
        output
    }
}
