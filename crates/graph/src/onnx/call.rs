//! One ONNX node as it is imported: its inputs and its attributes.

use std::ops::{Deref, DerefMut};

use dawnwatch_formats::onnx::{Attribute, Node};

use super::importer::{Importer, Value};
use super::{Result, unsupported};

pub struct Call<'i, 'a> {
    pub importer: &'i mut Importer<'a>,
    pub source: &'a Node,
}

/// An axis that may be counted from the end, among `rank`.
pub fn axis_among(axis: i64, rank: usize) -> Result<usize> {
    let from_start = if axis < 0 { axis + rank as i64 } else { axis };
    require!((0..rank as i64).contains(&from_start), "{axis} is outside an extent of {rank}");
    Ok(from_start as usize)
}

/// Whole numbers that may not be negative.
pub fn as_extents(integers: &[i64]) -> Result<Vec<usize>> {
    let extents: Option<Vec<usize>> = integers.iter().map(|&integer| integer.try_into().ok()).collect();
    extents.ok_or_else(|| unsupported("a size is negative"))
}

impl<'a> Call<'_, 'a> {
    pub fn optional_input(&mut self, index: usize) -> Result<Option<Value>> {
        let name = self.source.inputs.get(index).filter(|name| !name.is_empty());
        name.map(|name| self.importer.named(name)).transpose()
    }

    pub fn input(&mut self, index: usize) -> Result<Value> {
        self.optional_input(index)?.ok_or_else(|| unsupported("an input is missing"))
    }

    pub fn all_inputs(&mut self) -> Result<Vec<Value>> {
        (0..self.source.inputs.len().max(1)).map(|index| self.input(index)).collect()
    }

    pub fn attribute(&self, name: &str) -> Option<&'a Attribute> {
        self.source.attributes.iter().find(|attribute| attribute.name == name)
    }

    pub fn int(&self, name: &str, default: i64) -> i64 {
        self.attribute(name).map_or(default, |attribute| attribute.integer.unwrap_or(0))
    }

    pub fn flag(&self, name: &str) -> bool {
        self.int(name, 0) != 0
    }

    pub fn float(&self, name: &str, default: f32) -> f32 {
        self.attribute(name).map_or(default, |attribute| attribute.float.unwrap_or(0.0))
    }

    pub fn text(&self, name: &str, default: &'a str) -> &'a str {
        let text = self.attribute(name).and_then(|attribute| attribute.text.as_deref());
        text.map_or(default, |text| str::from_utf8(text).unwrap_or_default())
    }

    pub fn ints(&self, name: &str) -> Option<Vec<i64>> {
        self.attribute(name).map(|attribute| attribute.integers.clone())
    }

    /// The attribute `axis`, among `rank`.
    pub fn axis(&self, default: i64, rank: usize) -> Result<usize> {
        axis_among(self.int("axis", default), rank)
    }

    /// Whole numbers that older operator sets give as an attribute, and newer ones as an input.
    pub fn integers(&mut self, attribute: &str, input: usize) -> Result<Option<Vec<i64>>> {
        let Some(value) = self.optional_input(input)? else { return Ok(self.ints(attribute)) };
        Ok(Some(self.numbers(&value)?.iter().map(|&number| number as i64).collect()))
    }

    pub fn required_integers(&mut self, attribute: &str, input: usize) -> Result<Vec<i64>> {
        self.integers(attribute, input)?.ok_or_else(|| unsupported(format!("`{attribute}` is missing")))
    }

    /// The same for one number.
    pub fn number(&mut self, attribute: &str, input: usize, default: f32) -> Result<f32> {
        let Some(value) = self.optional_input(input)? else { return Ok(self.float(attribute, default)) };
        require!(value.count() == 1, "`{attribute}` is not one number");
        Ok(self.numbers(&value)?[0] as f32)
    }
}

impl<'a> Deref for Call<'_, 'a> {
    type Target = Importer<'a>;

    fn deref(&self) -> &Importer<'a> {
        self.importer
    }
}

impl<'a> DerefMut for Call<'_, 'a> {
    fn deref_mut(&mut self) -> &mut Importer<'a> {
        self.importer
    }
}
