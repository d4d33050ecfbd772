//! Depthwise convolution, a band of rows and a panel of channels at a time.
//!
//! The input is first staged in *planes*: one vector of channels of a few rows, with the padding beside them.
//! A linear layer before the convolution writes straight into the planes, so its large output is never stored.

use std::ops::Range;

use pulp::Simd;

use super::function::Function;
use super::geometry::{Convolution, items_in};
use super::product::{Left, Reach, Right, panels};
use super::tile::Rows;
use crate::buffer::Buffer;
use crate::matrix::{Matrix, MatrixMut, SharedMatrix};
use crate::parallel::{self, block, blocks};
use crate::scratch::{staggered, with_scratch};
use crate::shape::len_of;
use crate::simd::{self, load_some, store_some};

/// A whole image is one band if its plane has at most this many floats.
const WHOLE_PLANE: usize = 8 * 1024;
/// Otherwise the planes of all channels together have about this many.
const BAND_BUDGET: usize = 48 * 1024;

/// The linear layer whose output is convolved.
#[derive(Clone, Copy)]
pub struct Expansion<'a> {
    pub weights: &'a Right,
    pub reach: &'a Reach,
    /// Floats in a pixel of its input.
    pub inputs: usize,
    pub function: Function,
}

pub struct Depthwise {
    conv: Convolution,
    /// For each vector of channels, its bias and then its taps.
    weights: Buffer,
    panels: Vec<Range<usize>>,
    /// Output pixels that are summed at once.
    tile: usize,
    /// Vectors in a row of a plane.
    pitch: usize,
    /// Output rows in a band.
    band: usize,
    /// Rows in a plane. Input row `y` is at `y % ring`, where the next band finds it again.
    ring: usize,
}

/// The rows of one image that are computed together.
struct Band {
    /// Counted through all the images.
    first_input_row: usize,
    /// The input rows that no earlier band has staged.
    new_rows: Range<usize>,
    output_rows: Range<usize>,
    /// Where each new pixel goes in a plane.
    places: Vec<usize>,
    /// For each output row and each row of the window, where that input row starts in a plane, in vectors.
    sources: Vec<Option<usize>>,
}

impl Depthwise {
    pub fn pack(conv: &Convolution, weights: &[f32], bias: &[f32]) -> Self {
        let lanes = simd::lanes();
        let Convolution { pixels: [height, width], outputs: channels, window, .. } = *conv;
        let mut packed = Buffer::new(len_of([channels.next_multiple_of(lanes), conv.depth() + 1]));
        packed.fill(0.0);
        for (vector, target) in packed.chunks_mut((conv.depth() + 1) * lanes).enumerate() {
            let own = block(vector, lanes, channels);
            for (target, source) in target.chunks_mut(lanes).zip([bias].into_iter().chain(weights.chunks(channels))) {
                target[..own.len()].copy_from_slice(&source[own.clone()]);
            }
        }
        let [output_height, output_width] = conv.output_pixels();
        let tile = if output_width.div_ceil(7) * 7 < output_width.div_ceil(8) * 8 { 7 } else { 8 };
        let read = (output_width.next_multiple_of(tile) - 1) * window.stride[1] + window.span(1);
        let pitch = read.max(window.padding[1].0 + width);
        let band = if height * pitch * lanes <= WHOLE_PLANE {
            output_height
        } else {
            let rows = BAND_BUDGET / (pitch * channels);
            (rows.saturating_sub(window.span(0)) / window.stride[0] + 1).max(2).min(output_height)
        };
        let ring = height.min((band - 1) * window.stride[0] + window.span(0));
        Self { conv: *conv, weights: packed, panels: panels(channels), tile, pitch, band, ring }
    }

    /// With an expansion, `input` is that layer's.
    pub fn run(&self, input: &[f32], expansion: Option<Expansion>, function: Function) -> Buffer {
        let conv = &self.conv;
        let lanes = simd::lanes();
        let inputs = expansion.map_or(conv.inputs, |expansion| expansion.inputs);
        let images = items_in(input, len_of(conv.pixels).saturating_mul(inputs));
        let input = Matrix::dense(input, images * len_of(conv.pixels), inputs);
        let [output_height, output_width] = conv.output_pixels();
        let mut output = Buffer::new(len_of([images, conv.output_len()]));
        let shared = SharedMatrix::new(&mut output, conv.outputs);

        let plane_len = staggered(self.ring * self.pitch * lanes);
        let sums_len = staggered(self.band * output_width.next_multiple_of(self.tile) * lanes);
        let widest = self.panels.iter().map(|panel| panel.len().div_ceil(lanes)).max().unwrap_or(0);
        let task_panels = self.panels.len().div_ceil(parallel::threads());
        // With one band, nothing has to be kept, and every panel uses the same planes.
        let has_one_band = self.band == output_height;
        parallel::for_each(self.panels.len().div_ceil(task_panels), &|task| {
            let panels = block(task, task_panels, self.panels.len());
            let channels = self.panels[panels.start].start..self.panels[panels.end - 1].end;
            let plane_count = if has_one_band { widest } else { channels.len().div_ceil(lanes) };
            with_scratch(plane_count * plane_len + widest * sums_len, |scratch| {
                let (all_planes, sums) = scratch.split_at_mut(plane_count * plane_len);
                all_planes.fill(0.0);
                for image in 0..images {
                    for band in self.bands(image) {
                        for panel in panels.clone() {
                            let own = &self.panels[panel];
                            let vectors = own.len().div_ceil(lanes);
                            let first_plane = if has_one_band { 0 } else { (own.start - channels.start) / lanes };
                            let planes = &mut all_planes[first_plane * plane_len..][..vectors * plane_len];
                            self.stage(input, expansion, &band, panel, planes);
                            let pairs = planes.chunks(plane_len).zip(sums.chunks_mut(sums_len));
                            for (index, (plane, sums)) in pairs.enumerate() {
                                self.slide(&band, own.start / lanes + index, plane, sums);
                            }
                            let first = (image * output_height + band.output_rows.start) * output_width;
                            let pixels = first..first + band.output_rows.len() * output_width;
                            // SAFETY: two tasks have different channels.
                            let target = unsafe { shared.block(pixels, own.clone()) };
                            vectorized!(|simd| self.write(simd, sums, sums_len, function, target));
                        }
                    }
                }
            });
        });
        output
    }

    fn bands(&self, image: usize) -> impl Iterator<Item = Band> {
        let Convolution { pixels: [height, width], window, .. } = self.conv;
        let lanes = simd::lanes();
        let input_row = move |padded: usize| padded.saturating_sub(window.padding[0].0).min(height);
        let end_of = move |output_row: usize| input_row(output_row * window.stride[0] + window.span(0));
        blocks(0..self.conv.output_pixels()[0], self.band).map(move |output_rows| {
            let staged = output_rows.start.checked_sub(1).map_or(0, end_of);
            let new_rows = staged.max(input_row(output_rows.start * window.stride[0]))..end_of(output_rows.end - 1);
            let mut places = Vec::with_capacity(new_rows.len() * width);
            for y in new_rows.clone() {
                let start = y % self.ring * self.pitch + window.padding[1].0;
                places.extend((start..start + width).map(|place| place * lanes));
            }
            let mut sources = Vec::with_capacity(output_rows.len() * window.size[0]);
            for y in output_rows.clone() {
                let rows = (0..window.size[0]).map(|tap| window.source(0, y, tap, height));
                sources.extend(rows.map(|row| row.map(|row| row % self.ring * self.pitch)));
            }
            Band { first_input_row: image * height, new_rows, output_rows, places, sources }
        })
    }

    /// Puts a band's new rows into a panel's planes.
    fn stage(&self, input: Matrix, expansion: Option<Expansion>, band: &Band, panel: usize, planes: &mut [f32]) {
        if band.places.is_empty() {
            return;
        }
        let first = (band.first_input_row + band.new_rows.start) * self.conv.pixels[1];
        let pixels = first..first + band.places.len();
        match expansion {
            Some(Expansion { weights, reach, inputs, function }) => {
                let rows = Rows::Even { count: pixels.len(), stride: inputs };
                let left = Left::new(input.values_from(first), rows, reach);
                weights.multiply_into_planes(left, panel, planes, &band.places, function);
            }
            None => {
                let source = input.block(pixels, self.panels[panel].clone());
                vectorized!(|simd| copy_into_planes(simd, source, &band.places, planes));
            }
        }
    }

    /// The sums of one vector of channels, in rows of whole tiles.
    fn slide(&self, band: &Band, vector: usize, plane: &[f32], sums: &mut [f32]) {
        let len = (self.conv.depth() + 1) * simd::lanes();
        let slide = Slide { depthwise: self, band, weights: &self.weights[vector * len..][..len], plane };
        if self.tile == 7 { slide.choose::<7>(sums) } else { slide.choose::<8>(sums) }
    }

    /// From planes of sums, `sums_len` floats apart, to the output.
    #[inline(always)]
    fn write<S: Simd>(&self, simd: S, sums: &[f32], sums_len: usize, function: Function, mut target: MatrixMut) {
        let width = self.conv.output_pixels()[1];
        let padded_width = width.next_multiple_of(self.tile);
        let (sums, _) = S::as_simd_f32s(sums);
        let plane_len = sums_len / S::F32_LANES;
        with_function!(simd, function, |apply| for y in 0..target.rows() / width {
            for x in 0..width {
                let (vectors, rest) = S::as_mut_simd_f32s(target.row_mut(y * width + x));
                let mut place = y * padded_width + x;
                for vector in vectors {
                    *vector = apply(sums[place]);
                    place += plane_len;
                }
                if !rest.is_empty() {
                    store_some(simd, rest, apply(sums[place]));
                }
            }
        });
    }
}

#[inline(always)]
fn copy_into_planes<S: Simd>(simd: S, source: Matrix, places: &[usize], planes: &mut [f32]) {
    let (planes, _) = S::as_mut_simd_f32s(planes);
    let plane_len = planes.len() / source.columns().div_ceil(S::F32_LANES);
    for (pixel, place) in places.iter().enumerate() {
        let (vectors, rest) = S::as_simd_f32s(source.row(pixel));
        let mut place = place / S::F32_LANES;
        for &vector in vectors {
            planes[place] = vector;
            place += plane_len;
        }
        if !rest.is_empty() {
            planes[place] = load_some(simd, rest);
        }
    }
}

/// A window's way over one plane.
struct Slide<'a> {
    depthwise: &'a Depthwise,
    band: &'a Band,
    weights: &'a [f32],
    plane: &'a [f32],
}

impl Slide<'_> {
    fn choose<const TILE: usize>(&self, sums: &mut [f32]) {
        let window = &self.depthwise.conv.window;
        match (window.size[1], window.stride[1], window.dilation[1]) {
            (3, 1, 1) => self.run::<TILE, 3, 1>(sums),
            (3, 2, 1) => self.run::<TILE, 3, 2>(sums),
            (5, 1, 1) => self.run::<TILE, 5, 1>(sums),
            (5, 2, 1) => self.run::<TILE, 5, 2>(sums),
            (7, 1, 1) => self.run::<TILE, 7, 1>(sums),
            (7, 2, 1) => self.run::<TILE, 7, 2>(sums),
            _ => self.run::<TILE, 0, 0>(sums),
        }
    }

    /// A `SIZE` of zero serves any window, more slowly.
    #[inline(never)]
    fn run<const TILE: usize, const SIZE: usize, const STRIDE: usize>(&self, sums: &mut [f32]) {
        vectorized!(|simd| self.run_with::<_, TILE, SIZE, STRIDE>(simd, sums));
    }

    #[inline(always)]
    fn run_with<S: Simd, const TILE: usize, const SIZE: usize, const STRIDE: usize>(&self, simd: S, sums: &mut [f32]) {
        let window = self.depthwise.conv.window;
        let tiles_across = self.depthwise.conv.output_pixels()[1].div_ceil(TILE);
        let size = if SIZE == 0 { window.size[1] } else { SIZE };
        let stride = if SIZE == 0 { window.stride[1] } else { STRIDE };
        let (plane, _) = S::as_simd_f32s(self.plane);
        let (bias, taps) = S::as_simd_f32s(self.weights).0.split_first().expect("the bias comes first");
        let (tiles, _) = S::as_mut_simd_f32s(sums).0.as_chunks_mut::<TILE>();
        for (sources, tiles) in self.band.sources.chunks(window.size[0]).zip(tiles.chunks_mut(tiles_across)) {
            for (index, tile) in tiles.iter_mut().enumerate() {
                let mut sums = [*bias; TILE];
                for (source, taps) in sources.iter().zip(taps.chunks_exact(size)) {
                    let Some(source) = source else { continue };
                    let start = source + index * TILE * stride;
                    if SIZE > 0 {
                        add_row::<S, TILE, SIZE, STRIDE>(simd, &mut sums, &plane[start..], taps);
                        continue;
                    }
                    for (tap, &weight) in taps.iter().enumerate() {
                        let row = &plane[start + tap * window.dilation[1]..];
                        for x in 0..TILE {
                            sums[x] = simd.mul_add_e_f32s(row[x * stride], weight, sums[x]);
                        }
                    }
                }
                *tile = sums;
            }
        }
    }
}

/// Adds one row of the window to a tile's sums.
#[inline(always)]
fn add_row<S: Simd, const TILE: usize, const SIZE: usize, const STRIDE: usize>(
    simd: S,
    sums: &mut [S::f32s; TILE],
    row: &[S::f32s],
    taps: &[S::f32s],
) {
    let row = &row[..(TILE - 1) * STRIDE + SIZE];
    for x in 0..TILE {
        for tap in 0..SIZE {
            sums[x] = simd.mul_add_e_f32s(row[x * STRIDE + tap], taps[tap], sums[x]);
        }
    }
}
