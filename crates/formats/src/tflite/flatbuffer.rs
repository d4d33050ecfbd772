//! Reading a FlatBuffer with every offset checked. The `flatbuffers` crate's reader is unsafe without generated code.

use std::cell::Cell;

use anyhow::{Context, Result};
use bytemuck::Pod;

pub const DAMAGED: &str = "it is cut short, or not a TFLite model";

pub struct FlatBuffer<'a> {
    bytes: &'a [u8],
    /// How many more bytes may be copied out. Tables may share their lists, which would let a small file fill the memory.
    budget: Cell<usize>,
}

/// Its fields are named by their slots, which are in [`super::schema`].
#[derive(Clone, Copy)]
pub struct Table<'a> {
    buffer: &'a FlatBuffer<'a>,
    position: usize,
}

impl<'a> FlatBuffer<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, budget: Cell::new(2 * bytes.len()) }
    }

    pub fn root(&'a self) -> Result<Table<'a>> {
        Ok(Table { buffer: self, position: self.follow(0)? })
    }

    fn value<T: Pod>(&self, position: usize) -> Result<T> {
        let bytes = self.bytes.get(position..position + size_of::<T>()).context(DAMAGED)?;
        Ok(bytemuck::pod_read_unaligned(bytes))
    }

    /// Where the offset at `position` points.
    fn follow(&self, position: usize) -> Result<usize> {
        Ok(position + self.value::<u32>(position)? as usize)
    }

    /// The items that follow the four-byte count at `position`.
    fn list<T: Pod>(&self, position: usize) -> Result<Vec<T>> {
        let len = self.value::<u32>(position)? as usize * size_of::<T>();
        self.budget.set(self.budget.get().checked_sub(len).context(DAMAGED)?);
        let start = position + 4;
        Ok(bytemuck::pod_collect_to_vec(self.bytes.get(start..start + len).context(DAMAGED)?))
    }
}

impl Table<'_> {
    /// Where a field is, if the table has it.
    fn field(self, slot: u16) -> Result<Option<usize>> {
        let vtable_offset = self.buffer.value::<i32>(self.position)? as isize;
        let vtable = self.position.checked_add_signed(-vtable_offset).context(DAMAGED)?;
        let vtable_len: u16 = self.buffer.value(vtable)?;
        if slot >= vtable_len {
            return Ok(None);
        }
        let offset: u16 = self.buffer.value(vtable + usize::from(slot))?;
        Ok((offset > 0).then_some(self.position + usize::from(offset)))
    }

    /// Where a field that holds an offset points, if the table has it.
    fn target(self, slot: u16) -> Result<Option<usize>> {
        self.field(slot)?.map(|position| self.buffer.follow(position)).transpose()
    }

    pub fn has(self, slot: u16) -> Result<bool> {
        Ok(self.field(slot)?.is_some())
    }

    pub fn number<T: Pod>(self, slot: u16, default: T) -> Result<T> {
        self.field(slot)?.map_or(Ok(default), |position| self.buffer.value(position))
    }

    pub fn table(self, slot: u16) -> Result<Option<Self>> {
        Ok(self.target(slot)?.map(|position| Self { position, ..self }))
    }

    pub fn list<T: Pod>(self, slot: u16) -> Result<Vec<T>> {
        self.target(slot)?.map_or(Ok(Vec::new()), |position| self.buffer.list(position))
    }

    pub fn text(self, slot: u16) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.list(slot)?).into_owned())
    }

    pub fn tables(self, slot: u16) -> Result<Vec<Self>> {
        let Some(list) = self.target(slot)? else { return Ok(Vec::new()) };
        let offsets = self.buffer.list::<u32>(list)?;
        // Each offset counts from its own place in the list.
        let table = |(index, offset): (usize, u32)| Self { position: list + 4 + 4 * index + offset as usize, ..self };
        Ok(offsets.into_iter().enumerate().map(table).collect())
    }
}
