//! Telling a resumed script from a new run. Only the weights that it starts from can, so a run keeps a few values of
//! them wherever the script may have saved.

use anyhow::Result;
use dawnwatch_core::run::names::PRIVATE;
use dawnwatch_core::run::{MAX_JSON_BYTES, parse_versioned, versioned};
use dawnwatch_core::units::Step;
use dawnwatch_storage::Storage;

use crate::messages::{Mark, Position, Sample};

/// As a share of a tensor's size. Some trainers save in 16 bits.
const TOLERANCE: f32 = 5e-3;

pub fn file() -> String {
    format!("{PRIVATE}/marks.jsonl")
}

fn line(mark: &Mark) -> Result<String> {
    // A kill may have left half a line before it.
    Ok(format!("\n{}", serde_json::to_string(&versioned(mark))?))
}

pub fn add(storage: &dyn Storage, mark: &Mark) -> Result<()> {
    storage.append(&file(), line(mark)?.as_bytes())
}

pub fn read(storage: &dyn Storage) -> Result<Vec<Mark>> {
    let bytes = storage.read_range(&file(), 0, 16 * MAX_JSON_BYTES)?.unwrap_or_default();
    Ok(bytes.split(|&byte| byte == b'\n').filter_map(|line| parse_versioned(line).ok()).collect())
}

pub fn forget_after(storage: &dyn Storage, step: Step) -> Result<()> {
    let kept = read(storage)?.into_iter().filter(|mark| mark.position.step <= step);
    storage.publish(&file(), kept.map(|mark| line(&mark)).collect::<Result<String>>()?.as_bytes())
}

fn distance_of_tensors((count, values): &Sample, (other_count, others): &Sample) -> f32 {
    if count != other_count {
        return f32::INFINITY;
    }
    let apart: f32 = values.iter().zip(others).map(|(a, b)| (a - b).powi(2)).sum();
    let size: f32 = values.iter().map(|value| value.powi(2)).sum();
    if apart == 0.0 { 0.0 } else { (apart / size).sqrt() }
}

/// One may have more tensors than the other, as after layers are unfrozen.
fn distance(first: &[Sample], second: &[Sample]) -> f32 {
    let (fewer, more) = if first.len() <= second.len() { (first, second) } else { (second, first) };
    let nearest = |sample| more.iter().map(|other| distance_of_tensors(sample, other)).fold(f32::INFINITY, f32::min);
    fewer.iter().map(nearest).reduce(f32::max).unwrap_or(f32::INFINITY)
}

/// Where a run had these weights. `None` too if it began with them, as any script with its seed does.
pub fn position_of(marks: &[Mark], weights: &[Sample]) -> Option<Position> {
    let distances = marks.iter().map(|mark| (distance(weights, &mark.weights), mark.position));
    let near: Vec<_> = distances.filter(|(distance, _)| *distance <= TOLERANCE).collect();
    let least = near.iter().map(|(distance, _)| *distance).reduce(f32::min)?;
    let nearest = || near.iter().filter(|(distance, _)| *distance == least).map(|(_, position)| *position);
    nearest().next_back().filter(|_| nearest().all(|position| position.step > Step(0)))
}
