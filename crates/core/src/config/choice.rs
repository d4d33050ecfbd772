//! Enums that people choose from by name.

use std::fmt;

pub trait Choice: Copy + 'static {
    /// In the order that help lists them.
    const ALL: &'static [Self];

    /// As a flag spells it.
    fn name(self) -> &'static str;

    /// Other spellings that are accepted.
    fn aliases(self) -> &'static [&'static str] {
        &[]
    }

    /// By its name or an alias, in upper or lower case.
    fn from_name(text: &str) -> Option<Self> {
        let is_text = |spelling: &str| spelling.eq_ignore_ascii_case(text);
        Self::ALL.iter().copied().find(|choice| is_text(choice.name()) || choice.aliases().iter().copied().any(is_text))
    }
}

/// Writes a choice as its flag spells it.
pub fn write_name(choice: &impl Choice, f: &mut fmt::Formatter) -> fmt::Result {
    f.write_str(choice.name())
}
