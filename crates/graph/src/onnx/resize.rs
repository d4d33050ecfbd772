//! `Resize`, one axis at a time, as a weighted sum of a few gathers.

use dawnwatch_kernels::inference::Arithmetic;

use super::call::{Call, axis_among};
use super::importer::Value;
use super::{Result, unsupported};

pub fn resize(call: &mut Call) -> Result<Value> {
    let keeps_ratio = call.text("keep_aspect_ratio_policy", "stretch") != "stretch";
    let is_plain = !call.flag("antialias") && !call.flag("exclude_outside") && !keeps_ratio && call.operator_set >= 11;
    require!(is_plain, "it has a rare option");
    let mut value = call.input(0)?;
    let axes = call.ints("axes").unwrap_or_else(|| (0..value.rank() as i64).collect());
    let sizes = call.optional_input(3)?.filter(|sizes| sizes.count() > 0);
    let wanted = sizes.clone().map_or_else(|| call.input(2), Ok)?;
    let wanted = call.numbers(&wanted)?;
    require!(wanted.len() == axes.len() && axes.len() <= value.rank(), "it needs one size for each axis");
    for (&axis, &wanted) in axes.iter().zip(wanted.iter()) {
        let axis = axis_among(axis, value.rank())?;
        let extent = value.shape[axis] as f64;
        // In f32, as the scale is: otherwise 0.7 of 320 would fall short of 224.
        let (count, scale) = if sizes.is_some() {
            (wanted, wanted / extent)
        } else {
            (f64::from((extent as f32 * wanted as f32).floor()), wanted)
        };
        require!(count >= 1.0 && extent >= 1.0, "a size is 0");
        if scale != 1.0 {
            value = resized(call, &value, axis, count as usize, scale)?;
        }
    }
    Ok(value)
}

fn resized(call: &mut Call, input: &Value, axis: usize, count: usize, scale: f64) -> Result<Value> {
    call.reserve(&[4, count])?;
    let last = (input.shape[axis] - 1) as f64;
    let (step, start) = match call.text("coordinate_transformation_mode", "half_pixel") {
        "pytorch_half_pixel" | "align_corners" if count == 1 => (0.0, 0.0),
        "half_pixel" | "pytorch_half_pixel" => (1.0 / scale, 0.5 / scale - 0.5),
        "align_corners" => (last / (count - 1) as f64, 0.0),
        "asymmetric" => (1.0 / scale, 0.0),
        other => return Err(unsupported(format!("its coordinates are `{other}`"))),
    };
    // In f32, so that a place which should be whole does not fall just short.
    let places: Vec<f64> = (0..count).map(|index| f64::from((start + index as f64 * step) as f32)).collect();
    let indices =
        |round: &dyn Fn(f64) -> f64| places.iter().map(|&place| round(place).clamp(0.0, last) as usize).collect();
    let sharpness = f64::from(call.float("cubic_coeff_a", -0.75));
    let (offsets, kernel): (&[f64], &dyn Fn(f64) -> f64) = match call.text("mode", "nearest") {
        "linear" => (&[0.0, 1.0], &|distance| 1.0 - distance),
        "cubic" => (&[-1.0, 0.0, 1.0, 2.0], &|distance| cubic(distance, sharpness)),
        _ => {
            let round: fn(f64) -> f64 = match call.text("nearest_mode", "round_prefer_floor") {
                "floor" => f64::floor,
                "ceil" => f64::ceil,
                "round_prefer_ceil" => |place| (place + 0.5).floor(),
                _ => |place| (place - 0.5).ceil(),
            };
            return call.gathered(input, axis, indices(&round));
        }
    };
    let weight_shape = [&[count], &vec![1; input.rank() - axis - 1][..]].concat();
    let mut terms = Vec::new();
    for offset in offsets {
        let neighbours = call.gathered(input, axis, indices(&|place| place.floor() + offset))?;
        let weights = || places.iter().map(|place| kernel((place.floor() + offset - place).abs())).collect();
        let weights = call.known(weight_shape.clone(), true, weights)?;
        terms.push(call.combine(Arithmetic::Multiply, &neighbours, &weights)?);
    }
    terms[1..].iter().try_fold(terms[0].clone(), |sum, term| call.combine(Arithmetic::Add, &sum, term))
}

/// Keys's kernel, at a distance of up to 2.
fn cubic(distance: f64, sharpness: f64) -> f64 {
    if distance <= 1.0 {
        ((sharpness + 2.0) * distance - (sharpness + 3.0)) * distance * distance + 1.0
    } else {
        (((distance - 5.0) * distance + 8.0) * distance - 4.0) * sharpness
    }
}
