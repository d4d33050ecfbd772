//! Counting a file's fields before it is decoded. Two bytes of it can stand for a node that takes hundreds in memory.

use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use crate::error::FormatError;

/// The largest classifiers have a tenth of this.
const MAX_FIELDS: usize = 4_000_000;
const MAX_DEPTH: usize = 32;

#[derive(Clone, Copy)]
enum Message {
    Model,
    Graph,
    Node,
    Attribute,
    Tensor,
    /// An input or an output, or the type or the shape inside one.
    Declaration(usize),
}

impl Message {
    /// The message in one of its fields, if that can have many fields itself.
    fn inner(self, tag: u32) -> Option<Self> {
        match (self, tag) {
            (Self::Model, 7) | (Self::Attribute, 6) => Some(Self::Graph),
            (Self::Graph, 1) => Some(Self::Node),
            (Self::Node, 5) => Some(Self::Attribute),
            (Self::Graph | Self::Attribute, 5) => Some(Self::Tensor),
            (Self::Graph, 11 | 12) => Some(Self::Declaration(0)),
            (Self::Declaration(level @ (0 | 2)), 2) | (Self::Declaration(level @ 1), 1) => {
                Some(Self::Declaration(level + 1))
            }
            _ => None,
        }
    }
}

/// Damage passes here, since decoding then says what it is.
pub fn check(model: &[u8]) -> Result<(), FormatError> {
    count(model, Message::Model, 0, &mut 0)
}

fn count(mut bytes: &[u8], message: Message, depth: usize, fields: &mut usize) -> Result<(), FormatError> {
    while let Ok((tag, wire_type)) = decode_key(&mut bytes) {
        *fields += 1;
        if *fields > MAX_FIELDS || depth > MAX_DEPTH {
            return Err(FormatError::Unsuitable(format!(
                "it is over the limit of {MAX_FIELDS} fields, or its graphs are nested too deeply; export it again"
            )));
        }
        let Some(inner) = message.inner(tag).filter(|_| wire_type == WireType::LengthDelimited) else {
            if skip_field(wire_type, tag, &mut bytes, DecodeContext::default()).is_err() {
                break;
            }
            continue;
        };
        let len = decode_varint(&mut bytes).ok().and_then(|len| usize::try_from(len).ok());
        let Some((content, rest)) = len.and_then(|len| bytes.split_at_checked(len)) else { break };
        count(content, inner, depth + 1, fields)?;
        bytes = rest;
    }
    Ok(())
}
