//! 3×3 convolution by Winograd's algorithm, in tiles of `M`×`M` output pixels.
//!
//! A block of tiles is transformed into one matrix for each of a tile's `(M + 2)²` positions,
//! multiplied, and transformed back before it leaves the cache.

use std::ops::Range;

use pulp::Simd;

use super::buffer::{Buffer, staggered, with_scratch};
use super::conv::{Forward, batch_parts, sum_parts};
use super::finish::{Finish, Writer};
use super::gemm::{Panels, Product, ROW_MULTIPLE};
use super::parallel::{self, Disjoint, block, blocks, even_block};
use super::simd::{self, Upcoming, load, store};
use super::transforms::{Input, Output, OutputGradient, Tile, Transform, Weights, WeightsGradient, zeros};
use crate::compute::shape::{ConvShape, Window};

pub fn applies(shape: &ConvShape) -> bool {
    shape.window == Window { size: 3, stride: 1, padding: [(1, 1); 2] }
        && shape.groups == 1
        && shape.inputs.is_multiple_of(16)
        && shape.outputs.is_multiple_of(16)
}

const fn positions(m: usize) -> usize {
    (m + 2) * (m + 2)
}

/// The tiles that cover a batch of images, numbered row by row.
#[derive(Clone, Copy)]
struct Grid<const M: usize> {
    height: usize,
    width: usize,
    down: usize,
    across: usize,
    count: usize,
}

impl<const M: usize> Grid<M> {
    fn new(shape: &ConvShape) -> Self {
        let (down, across) = (shape.height.div_ceil(M), shape.width.div_ceil(M));
        let count = shape.batch * down * across;
        Self { height: shape.height, width: shape.width, down, across, count }
    }

    /// A tile's image, and the row and column of its first output pixel.
    #[inline(always)]
    fn locate(&self, tile: usize) -> [usize; 3] {
        let line = tile / self.across;
        [line / self.down, line % self.down * M, tile % self.across * M]
    }

    #[inline(always)]
    fn advance(&self, [image, y, x]: [usize; 3]) -> [usize; 3] {
        if x + M < self.width {
            [image, y, x + M]
        } else if y + M < self.height {
            [image, y + M, 0]
        } else {
            [image + 1, 0, 0]
        }
    }

    /// About the floats that `tiles` cover, `lead` rows further down; none if they would crowd the cache.
    fn upcoming(&self, start: *const f32, channels: usize, tiles: &Range<usize>, lead: usize) -> Upcoming {
        let [first, end] = [tiles.start, tiles.end].map(|tile| {
            let [image, y, _] = self.locate(tile.next_multiple_of(self.across));
            (image * self.height + y + lead) * self.width * channels
        });
        Upcoming::new(start, first..if channels <= 64 { end } else { first }, positions(M))
    }

    /// Transforms some channels of some tiles into `target`, as `[position, tile, channel]`.
    fn spread<T: Transform>(
        &self,
        (source, stride): (&[f32], usize),
        (tiles, channels): (Range<usize>, Range<usize>),
        (target, plane): (&mut [f32], usize),
    ) {
        let pixels = self.count / (self.down * self.across) * self.height * self.width;
        assert!(tiles.end <= self.count && channels.end <= stride && source.len() == pixels * stride);
        assert!(channels.len().is_multiple_of(simd::lanes()));
        assert!(tiles.len() * channels.len() <= plane && T::TO * T::TO * plane <= target.len());
        let (source, target) = (source[channels.start..].as_ptr(), target.as_mut_ptr());
        // SAFETY: by the assertions.
        unsafe {
            vectorized!(|simd| self.spread_with::<_, T>(
                simd,
                (source, stride),
                (tiles, channels.len()),
                (target, plane)
            ))
        }
    }

    #[inline(always)]
    unsafe fn spread_with<S: Simd, T: Transform>(
        &self,
        simd: S,
        (source, stride): (*const f32, usize),
        (tiles, channels): (Range<usize>, usize),
        (target, plane): (*mut f32, usize),
    ) {
        let border = (T::FROM - M) / 2;
        let mut at = self.locate(tiles.start);
        for index in 0..tiles.len() {
            let (top, left) = (at[1].wrapping_sub(border), at[2].wrapping_sub(border));
            let corner = (at[0] * self.height).wrapping_add(top).wrapping_mul(self.width);
            let corner = source.wrapping_add(corner.wrapping_add(left).wrapping_mul(stride));
            for channel in (0..channels).step_by(S::F32_LANES) {
                let mut tile = zeros(simd);
                for y in 0..T::FROM {
                    if top.wrapping_add(y) < self.height {
                        for x in 0..T::FROM {
                            if left.wrapping_add(x) < self.width {
                                let offset = (y * self.width + x) * stride + channel;
                                // SAFETY: the pixel is inside its image.
                                tile[y][x] = unsafe { load::<S>(corner.wrapping_add(offset)) };
                            }
                        }
                    }
                }
                let target = target.wrapping_add(index * channels + channel);
                // SAFETY: `spread` checked the planes' size.
                unsafe { store_tile::<S>(T::TO, &T::tile(simd, &tile), target, plane) }
            }
            at = self.advance(at);
        }
    }

    /// The reverse of `spread`: turns products into finished output pixels.
    ///
    /// # Safety
    /// `products` holds every position of these tiles; `output` and `finish` cover the batch, and
    /// no other thread has these tiles.
    #[inline(always)]
    unsafe fn collect<S: Simd>(
        &self,
        simd: S,
        (products, plane): (*const f32, usize),
        (tiles, channels): (Range<usize>, usize),
        (output, finish): (*mut f32, Finish),
    ) {
        let mut at = self.locate(tiles.start);
        for index in 0..tiles.len() {
            let [image, top, left] = at;
            let corner = ((image * self.height + top) * self.width + left) * channels;
            for channel in (0..channels).step_by(S::F32_LANES) {
                // SAFETY: the caller's promise; only pixels inside the image are written.
                let (tile, mut writer) = unsafe {
                    let offset = corner + channel;
                    (
                        load_tile(simd, M + 2, products.add(index * channels + channel), plane),
                        Writer::new(simd, finish.at(offset, channel), output.add(offset)),
                    )
                };
                let pixels = Output::<M>::tile(simd, &tile);
                for y in 0..M {
                    for x in 0..M {
                        if top + y < self.height && left + x < self.width {
                            writer.write((y * self.width + x) * channels, pixels[y][x]);
                        }
                    }
                }
                writer.close();
            }
            at = self.advance(at);
        }
    }
}

/// # Safety
/// `side²` vectors, `plane` floats apart, must be readable at `from`.
#[inline(always)]
unsafe fn load_tile<S: Simd>(simd: S, side: usize, from: *const f32, plane: usize) -> Tile<S> {
    let mut tile = zeros(simd);
    for y in 0..side {
        for x in 0..side {
            // SAFETY: the caller's promise.
            tile[y][x] = unsafe { load::<S>(from.add((y * side + x) * plane)) };
        }
    }
    tile
}

/// # Safety
/// `side²` vectors, `plane` floats apart, must be writable at `to` by this thread alone.
#[inline(always)]
unsafe fn store_tile<S: Simd>(side: usize, tile: &Tile<S>, to: *mut f32, plane: usize) {
    for x in 0..side {
        for y in 0..side {
            // SAFETY: the caller's promise.
            unsafe { store::<S>(to.add((y * side + x) * plane), tile[y][x]) }
        }
    }
}

/// Transforms `len` consecutive channels between two sets of planes.
///
/// # Safety
/// As for [`load_tile`] and [`store_tile`], for each vector of the channels.
unsafe fn transform_run<T: Transform>(len: usize, from: (*const f32, usize), to: (*mut f32, usize)) {
    #[inline(always)]
    unsafe fn with<S: Simd, T: Transform>(simd: S, len: usize, from: (*const f32, usize), to: (*mut f32, usize)) {
        for channel in (0..len).step_by(S::F32_LANES) {
            // SAFETY: the caller's promise.
            unsafe {
                let tile = load_tile(simd, T::FROM, from.0.add(channel), from.1);
                store_tile::<S>(T::TO, &T::tile(simd, &tile), to.0.add(channel), to.1);
            }
        }
    }
    // SAFETY: the caller's promise.
    unsafe { vectorized!(|simd| with::<_, T>(simd, len, from, to)) }
}

/// Weights as `[position, panel, input, width]`.
pub fn pack<const M: usize>(shape: &ConvShape, weights: &[f32]) -> Buffer {
    const INPUTS_PER_TASK: usize = 64;
    assert!(applies(shape));
    let (inputs, outputs, panels) = (shape.inputs, shape.outputs, Panels::new(shape.outputs));
    let plane = staggered(inputs * outputs);
    let mut packed = Buffer::new(positions(M) * plane);
    let shared = Disjoint::new(&mut packed);
    parallel::for_each(inputs.div_ceil(INPUTS_PER_TASK), &|task| {
        for panel in 0..panels.count() {
            for input in block(task, INPUTS_PER_TASK, inputs) {
                let from = weights[input * outputs + panel * panels.width..].as_ptr();
                let to = shared.start().wrapping_add((panel * inputs + input) * panels.width);
                // SAFETY: both have a plane for each position, and this task alone has `input`.
                unsafe { transform_run::<Weights<M>>(panels.width, (from, inputs * outputs), (to, plane)) }
            }
        }
    });
    packed
}

/// Tiles transformed at once: few enough to stay in cache, but enough to repay reading weights
/// that do not.
fn block_tiles(inputs: usize, outputs: usize) -> usize {
    if inputs * outputs <= 64 * 64 { ROW_MULTIPLE } else { 3 * ROW_MULTIPLE }
}

pub fn forward<const M: usize>(pass: &Forward) -> (Buffer, Vec<f64>) {
    let ConvShape { inputs, outputs, .. } = *pass.shape;
    assert!(applies(pass.shape));
    let (grid, panels) = (Grid::<M>::new(pass.shape), Panels::new(outputs));
    let row_multiple = panels.tile_rows();
    let size = even_block(grid.count, block_tiles(inputs, outputs), row_multiple);
    // Several blocks to a task where one would be too little work to hand to a thread.
    let task_size = size * (2048 / (inputs * outputs)).max(1);
    let (input_plane, output_plane) = (staggered(size * inputs), staggered(size * outputs));
    pass.run_tasks(grid.count.div_ceil(task_size), &|task, output, finish| {
        with_scratch(positions(M) * (input_plane + output_plane), |scratch| {
            let (spread, products) = scratch.split_at_mut(positions(M) * input_plane);
            for tiles in blocks(block(task, task_size, grid.count), size) {
                let part = (tiles.clone(), 0..inputs);
                grid.spread::<Input<M>>((pass.input, inputs), part, (spread, input_plane));
                let mut upcoming = [
                    grid.upcoming(pass.input.as_ptr(), inputs, &(tiles.end..tiles.end + size), 1),
                    grid.upcoming(output, outputs, &tiles, 0),
                    grid.upcoming(finish.residual, outputs, &tiles, 0),
                ];
                for position in 0..positions(M) {
                    upcoming.iter_mut().for_each(Upcoming::fetch_share);
                    let left = (&spread[position * input_plane..], inputs);
                    let right = &pass.packed[position * staggered(inputs * outputs)..];
                    let target = (products[position * output_plane..].as_mut_ptr(), outputs);
                    let product = Product::packed(tiles.len(), inputs, panels, left, right, target);
                    // SAFETY: a plane holds a whole block of tiles.
                    unsafe { product.run(&Finish::NOTHING) }
                }
                let products = (products.as_ptr(), output_plane);
                // SAFETY: every position was just computed, and tasks have different tiles.
                unsafe { vectorized!(|simd| grid.collect(simd, products, (tiles, outputs), (output, finish))) }
            }
        });
    })
}

pub fn weight_gradient<const M: usize>(shape: &ConvShape, input: &[f32], gradient: &[f32]) -> Buffer {
    /// Channels a side in one task's slice of the weights.
    const SLICE: usize = 128;
    let ConvShape { inputs, outputs, .. } = *shape;
    assert!(applies(shape));
    let grid = Grid::<M>::new(shape);
    let slices: Vec<_> = blocks(0..inputs, SLICE)
        .flat_map(|rows| blocks(0..outputs, SLICE).map(move |columns| (rows.clone(), columns)))
        .collect();
    let size = if inputs * outputs <= 64 * 64 { 32 } else { 64 };
    let part_tiles = grid.count.div_ceil(batch_parts(slices.len(), grid.count.div_ceil(2 * size)));
    let part_count = grid.count.div_ceil(part_tiles);
    let mut parts = Buffer::new(part_count * shape.weight_len());
    let shared = Disjoint::new(&mut parts);
    parallel::for_each(part_count * slices.len(), &|task| {
        let (part, (rows, columns)) = (task / slices.len(), &slices[task % slices.len()]);
        let panels = Panels::new(columns.len());
        let planes = [size * rows.len(), size * columns.len(), rows.len() * columns.len()].map(staggered);
        with_scratch(positions(M) * planes.iter().sum::<usize>(), |scratch| {
            let (left, scratch) = scratch.split_at_mut(positions(M) * planes[0]);
            let (right, sums) = scratch.split_at_mut(positions(M) * planes[1]);
            for (index, tiles) in blocks(block(part, part_tiles, grid.count), size).enumerate() {
                let (of_input, of_output) = ((tiles.clone(), rows.clone()), (tiles.clone(), columns.clone()));
                grid.spread::<Input<M>>((input, inputs), of_input, (left, planes[0]));
                grid.spread::<OutputGradient<M>>((gradient, outputs), of_output, (right, planes[1]));
                let next = tiles.end..tiles.end + size;
                let mut upcoming = [
                    grid.upcoming(input.as_ptr(), inputs, &next, 1),
                    grid.upcoming(gradient.as_ptr(), outputs, &next, 0),
                ];
                for position in 0..positions(M) {
                    upcoming.iter_mut().for_each(Upcoming::fetch_share);
                    let product = Product {
                        rows: rows.len(),
                        depth: tiles.len(),
                        panels,
                        left: left[position * planes[0]..].as_ptr(),
                        left_row_stride: 1,
                        left_depth_stride: rows.len(),
                        right: right[position * planes[1]..].as_ptr(),
                        right_depth_stride: columns.len(),
                        right_panel_stride: panels.width,
                        output: sums[position * planes[2]..].as_mut_ptr(),
                        output_stride: columns.len(),
                        accumulate: index > 0,
                    };
                    // SAFETY: the planes were cut to these sizes.
                    unsafe { product.run(&Finish::NOTHING) }
                }
            }
            for (index, row) in rows.clone().enumerate() {
                let from = (sums[index * columns.len()..].as_ptr(), planes[2]);
                let start = part * shape.weight_len() + row * outputs + columns.start;
                let to = (shared.start().wrapping_add(start), inputs * outputs);
                // SAFETY: this task alone has this slice of this part, in each of the nine taps.
                unsafe { transform_run::<WeightsGradient<M>>(columns.len(), from, to) }
            }
        });
    });
    sum_parts(parts, shape.weight_len())
}
