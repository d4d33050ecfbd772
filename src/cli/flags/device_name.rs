//! The value of `--device`.

use std::ffi::OsStr;

use clap::builder::{PossibleValue, TypedValueParser};
use clap::{Arg, Command, ValueEnum};
use dawnwatch_core::config::DeviceChoice;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceName {
    pub choice: DeviceChoice,
    /// The 1 of `cuda:1`.
    pub number: Option<usize>,
}

fn parse(text: &str) -> Result<DeviceName, &'static str> {
    let (name, number) = text.split_once(':').map_or((text, None), |(name, number)| (name, Some(number)));
    let choice = DeviceChoice::from_str(name.trim(), true).ok();
    match (choice, number.map(|number| number.trim().parse())) {
        (Some(choice), None) => Ok(DeviceName { choice, number: None }),
        (Some(choice), Some(Ok(number))) if choice.is_gpu_backend() => Ok(DeviceName { choice, number: Some(number) }),
        _ => Err("give auto, cpu, wgpu or cuda, or one GPU by its number from 0, as in cuda:1 or wgpu:1"),
    }
}

/// Unlike a plain function, it lists the names for help and completions.
#[derive(Clone)]
pub struct DeviceParser;

impl TypedValueParser for DeviceParser {
    type Value = DeviceName;

    fn parse_ref(&self, command: &Command, arg: Option<&Arg>, value: &OsStr) -> Result<DeviceName, clap::Error> {
        parse.parse_ref(command, arg, value)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(DeviceChoice::value_variants().iter().filter_map(ValueEnum::to_possible_value)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_gpu_backend_takes_a_number() {
        assert_eq!(parse("CUDA:1"), Ok(DeviceName { choice: DeviceChoice::Cuda, number: Some(1) }));
        assert_eq!(parse("vulkan"), Ok(DeviceName { choice: DeviceChoice::Wgpu, number: None }));
        for wrong in ["cpu:0", "auto:1", "cuda:", "cuda:-1", "cuda:0,1", "tpu", ""] {
            assert!(parse(wrong).is_err(), "{wrong}");
        }
    }
}
