//! Depthwise convolution, a band of rows and a panel of channels at a time.
//!
//! The input is first staged in *planes*: one vector of channels of a few rows, with the padding beside them.
//! A linear layer before the convolution writes straight into the planes, so its large output is never stored.

use std::ops::Range;

use pulp::Simd;

use super::function::Function;
use super::geometry::{Convolution, items_in};
use super::product::{Left, Reach, Right, panels};
use super::slide::Slide;
use super::tile::Rows;
use crate::buffer::Buffer;
use crate::matrix::{Matrix, SharedMatrix};
use crate::parallel::{self, block, blocks};
use crate::scratch::{staggered, with_scratch};
use crate::shape::len_of;
use crate::simd::{self, load_some};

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
    output_width: usize,
    /// Output pixels that are summed at once.
    tile: usize,
    /// Floats from one plane to the next.
    plane_len: usize,
    bands: Vec<Band>,
}

/// The rows of an image that are computed together. A plane's rows are a ring, so the next band finds those that both
/// need where they were.
struct Band {
    /// The first input row that no earlier band has staged.
    first_new_row: usize,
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
        let plane_len = staggered(ring * pitch * lanes);
        let bands = Band::all(conv, band, ring, pitch);
        Self { conv: *conv, weights: packed, panels: panels(channels), output_width, tile, plane_len, bands }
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

        let plane_len = self.plane_len;
        let widest = self.panels.iter().map(|panel| panel.len().div_ceil(lanes)).max().unwrap_or(0);
        let task_panels = self.panels.len().div_ceil(parallel::threads());
        // With one band, nothing has to be kept, and every panel uses the same planes.
        let has_one_band = self.bands.len() == 1;
        let places: Vec<Option<Rows>> =
            self.bands.iter().map(|band| (!band.places.is_empty()).then(|| Rows::listed(&band.places))).collect();
        parallel::for_each(self.panels.len().div_ceil(task_panels), &|task| {
            let panels = block(task, task_panels, self.panels.len());
            let channels = self.panels[panels.start].start..self.panels[panels.end - 1].end;
            let plane_count = if has_one_band { widest } else { channels.len().div_ceil(lanes) };
            with_scratch(plane_count * plane_len, |all_planes| {
                all_planes.fill(0.0);
                for image in 0..images {
                    for (band, &places) in self.bands.iter().zip(&places) {
                        let first_input = (image * conv.pixels[0] + band.first_new_row) * conv.pixels[1];
                        let first_output = (image * output_height + band.output_rows.start) * output_width;
                        let output_pixels = first_output..first_output + band.output_rows.len() * output_width;
                        for panel in panels.clone() {
                            let own = self.panels[panel].clone();
                            let first_plane = if has_one_band { 0 } else { (own.start - channels.start) / lanes };
                            let planes =
                                &mut all_planes[first_plane * plane_len..][..own.len().div_ceil(lanes) * plane_len];
                            if let Some(places) = places {
                                let source = input.block(first_input..first_input + places.count(), 0..inputs);
                                self.stage(source, expansion, band, places, panel, planes);
                            }
                            for (plane, channels) in planes.chunks(plane_len).zip(blocks(own, lanes)) {
                                let slide = self.slide(band, channels.start, plane, function);
                                // SAFETY: two tasks have different channels.
                                slide.run(self.tile, unsafe { shared.block(output_pixels.clone(), channels) });
                            }
                        }
                    }
                }
            });
        });
        output
    }

    /// Puts a band's new pixels into one panel's planes. `places` are the band's.
    fn stage(
        &self,
        pixels: Matrix,
        expansion: Option<Expansion>,
        band: &Band,
        places: Rows,
        panel: usize,
        planes: &mut [f32],
    ) {
        if let Some(Expansion { weights, reach, function, .. }) = expansion {
            let left = Left::new(pixels.values_from(0), Rows::even(pixels.rows(), pixels.stride()), reach);
            return weights.multiply_into_planes(left, panel, planes, places, function);
        }
        let source = pixels.block(0..pixels.rows(), self.panels[panel].clone());
        vectorized!(|simd| copy_into_planes(simd, source, &band.places, planes));
    }

    /// For the vector of channels that begins with `channel`.
    fn slide<'a>(&'a self, band: &'a Band, channel: usize, plane: &'a [f32], function: Function) -> Slide<'a> {
        let channel_len = self.conv.depth() + 1;
        let weights = &self.weights[channel * channel_len..(channel + simd::lanes()) * channel_len];
        Slide {
            window: &self.conv.window,
            output_width: self.output_width,
            sources: &band.sources,
            weights,
            plane,
            function,
        }
    }
}

impl Band {
    /// Cuts the output into bands of `rows` rows, for planes of `ring` rows of `pitch` vectors.
    fn all(conv: &Convolution, rows: usize, ring: usize, pitch: usize) -> Vec<Self> {
        let Convolution { pixels: [height, width], window, .. } = *conv;
        let lanes = simd::lanes();
        let input_row = |padded: usize| padded.saturating_sub(window.padding[0].0).min(height);
        let end_of = |output_row: usize| input_row(output_row * window.stride[0] + window.span(0));
        let mut bands = Vec::new();
        for output_rows in blocks(0..conv.output_pixels()[0], rows) {
            let staged = output_rows.start.checked_sub(1).map_or(0, end_of);
            let first_new_row = staged.max(input_row(output_rows.start * window.stride[0]));
            let mut places = Vec::new();
            for y in first_new_row..end_of(output_rows.end - 1) {
                let start = y % ring * pitch + window.padding[1].0;
                places.extend((start..start + width).map(|place| place * lanes));
            }
            let mut sources = Vec::new();
            for y in output_rows.clone() {
                let rows = (0..window.size[0]).map(|tap| window.source(0, y, tap, height));
                sources.extend(rows.map(|row| row.map(|row| row % ring * pitch)));
            }
            bands.push(Self { first_new_row, output_rows, places, sources });
        }
        bands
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
