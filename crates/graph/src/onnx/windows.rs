//! Convolution and pooling, over one axis or two.

use dawnwatch_kernels::inference::{Arithmetic, Convolution, Pooling, Sliding};

use super::call::{Call, as_extents};
use super::importer::{Value, check_shape};
use super::{Result, unsupported};
use crate::graph::Op;

/// A stride may be longer than a small map, but the kernels make room for a few of them.
const MOST_IDLE_STRIDE: usize = 64;
const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];
const CHANNELS_FIRST: [usize; 4] = [0, 3, 1, 2];

/// An image or a kernel with one axis of pixels gets a height of 1.
fn four_axes(value: &Value) -> Result<[usize; 4]> {
    match value.shape[..] {
        _ if value.count() == 0 => Err(unsupported("an input is empty")),
        [outer, channels, width] => Ok([outer, channels, 1, width]),
        [outer, channels, height, width] => Ok([outer, channels, height, width]),
        _ => Err(unsupported("it is not over one axis or two")),
    }
}

/// Does `op` on an input with its channels last, and gives the result as ONNX has it. `inputs` are the others.
fn with_channels_last(call: &mut Call, op: Op, input: &Value, inputs: &[&Value], output: [usize; 3]) -> Result<Value> {
    let shape = four_axes(input)?;
    let image = call.transposed(&input.reshaped(shape.to_vec()), &CHANNELS_LAST)?;
    let [height, width, channels] = output;
    let result = call.add(op, &[&[&image], inputs].concat(), vec![shape[0], height, width, channels])?;
    let result = call.transposed(&result, &CHANNELS_FIRST)?;
    Ok(if input.rank() == 3 { result.reshaped(vec![shape[0], channels, width]) } else { result })
}

/// An attribute with `LISTS` lists of one number for each axis of pixels, as those lists for two axes.
fn pairs<const LISTS: usize>(call: &Call, name: &str, input: &Value, default: usize) -> Result<[[usize; 2]; LISTS]> {
    let axes = input.rank() - 2;
    let values = call.ints(name).map_or(Ok(vec![default; LISTS * axes]), |values| as_extents(&values))?;
    require!(values.len() == LISTS * axes, "`{name}` has the wrong length");
    check_shape(&[values.iter().copied().max().unwrap_or(0)])?;
    Ok(std::array::from_fn(
        |list| if axes == 1 { [default, values[list]] } else { [values[2 * list], values[2 * list + 1]] },
    ))
}

fn window(call: &Call, input: &Value, size: [usize; 2]) -> Result<Sliding> {
    let [_, _, height, width] = four_axes(input)?;
    let [stride] = pairs(call, "strides", input, 1)?;
    let [dilation] = pairs(call, "dilations", input, 1)?;
    let [before, after] = pairs(call, "pads", input, 0)?;
    let padded = [before[0] + height + after[0], before[1] + width + after[1]];
    require!((0..2).all(|axis| (1..=padded[axis].max(MOST_IDLE_STRIDE)).contains(&stride[axis])), "a stride is absurd");
    let stated = Sliding { size, stride, dilation, padding: [(before[0], after[0]), (before[1], after[1])] };
    let same = stated.padded_to_cover([height, width]);
    Ok(match call.text("auto_pad", "NOTSET") {
        "SAME_UPPER" => same,
        "SAME_LOWER" => Sliding { padding: same.padding.map(|(before, after)| (after, before)), ..same },
        _ => stated,
    })
}

fn output_pixels(window: &Sliding, pixels: [usize; 2]) -> Result<[usize; 2]> {
    window.checked_output(pixels).ok_or_else(|| unsupported(format!("its window does not fit a map of {pixels:?}")))
}

pub fn conv(call: &mut Call) -> Result<Value> {
    let [input, kernel] = [call.input(0)?, call.input(1)?];
    let [_, inputs, height, width] = four_axes(&input)?;
    let kernel_shape @ [outputs, group_inputs, kernel_height, kernel_width] = four_axes(&kernel)?;
    let groups = inputs / group_inputs;
    let has_whole_groups = groups * group_inputs == inputs && outputs.is_multiple_of(groups);
    let fits = has_whole_groups && call.int("group", 1) == groups as i64 && kernel.rank() == input.rank();
    require!(fits, "a kernel of {:?} does not fit an input of {:?}", kernel.shape, input.shape);
    let bias = match call.optional_input(2)? {
        Some(bias) => bias,
        None => call.filled(0.0, outputs)?,
    };
    require!(bias.count() == outputs, "its bias has the wrong length");
    require!(call.is_constant(&kernel) && call.is_constant(&bias), "its weights depend on the image");
    let window = window(call, &input, [kernel_height, kernel_width])?;
    let conv = Convolution { pixels: [height, width], inputs, outputs, groups, window };
    let [height, width] = output_pixels(&window, conv.pixels)?;
    let kernel = call.transposed(&kernel.reshaped(kernel_shape.to_vec()), &[2, 3, 1, 0])?;
    let op = Op::layer(conv);
    with_channels_last(call, op, &input, &[&kernel, &bias], [height, width, outputs])
}

/// `Sum` stands for an average.
pub fn pool(call: &mut Call, pooling: Pooling) -> Result<Value> {
    let input = call.input(0)?;
    let [_, channels, height, width] = four_axes(&input)?;
    let pixels = [height, width];
    let [size] = pairs(call, "kernel_shape", &input, 1)?;
    let stated = window(call, &input, size)?;
    require!(pooling == Pooling::Max || stated.dilation == [1; 2], "it is dilated");
    let window = if call.flag("ceil_mode") { rounded_up(stated, pixels) } else { stated };
    let output = output_pixels(&window, pixels)?;
    let op = Op::Pool { pooling, image: [height, width, channels], window };
    let pooled = with_channels_last(call, op, &input, &[], [output[0], output[1], channels])?;
    if pooling == Pooling::Max {
        return Ok(pooled);
    }
    call.reserve(&[output[0].max(output[1]), size[0].max(size[1])])?;
    let counts_padding = call.flag("count_include_pad");
    let [down, across] = [0, 1].map(|axis| {
        let (before, after) = stated.padding[axis];
        let counted = if counts_padding { 0..before + pixels[axis] + after } else { before..before + pixels[axis] };
        let taps = |at: usize| (0..size[axis]).map(move |tap| at * window.stride[axis] + tap);
        (0..output[axis]).map(|at| taps(at).filter(|place| counted.contains(place)).count() as f64).collect::<Vec<_>>()
    });
    let shares = || down.iter().flat_map(|rows| across.iter().map(move |columns| 1.0 / (rows * columns))).collect();
    let shares = call.known(pooled.shape[2..].to_vec(), true, shares)?;
    call.combine(Arithmetic::Multiply, &pooled, &shares)
}

/// With enough more padding at the end for a last, partial window, if that would start inside the image.
fn rounded_up(mut window: Sliding, pixels: [usize; 2]) -> Sliding {
    for (axis, extent) in pixels.into_iter().enumerate() {
        let (before, after) = window.padding[axis];
        let room = (before + extent + after).saturating_sub(window.span(axis));
        let last_start = room.next_multiple_of(window.stride[axis]);
        if last_start < before + extent {
            window.padding[axis].1 = (last_start + window.span(axis)).saturating_sub(before + extent).max(after);
        }
    }
    window
}
