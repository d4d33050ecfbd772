//! Enums that people choose from by name. A `///` comment on one of their variants would show in `--help`.

/// As a flag spells it.
pub fn name_of(choice: &impl clap::ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}
