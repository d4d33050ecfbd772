//! Python's pickle format as plain data. Nothing is imported or called: a call becomes a record of
//! what would have been called, and with what.

use std::collections::HashMap;

const MAX_OPERATIONS: usize = 4_000_000;

/// An index into [`Pickle::objects`]. Objects refer to each other so, because they may form cycles.
pub type Id = usize;

#[derive(Debug, PartialEq)]
pub enum Object<'a> {
    Integer(i64),
    Text(&'a [u8]),
    /// A class or function, by its name without the module.
    Global(&'a [u8]),
    /// A list, tuple or set.
    Sequence(Vec<Id>),
    /// A dictionary, or what a call would have made.
    Instance {
        call: Option<[Id; 2]>,
        keys_and_values: Vec<Id>,
        state: Option<Id>,
    },
    /// Something stored outside the pickle, and what identifies it.
    Persistent(Id),
    /// A value that no checkpoint's structure depends on.
    Opaque,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PickleError {
    #[error("its pickle is cut short")]
    Truncated,
    #[error("its pickle is malformed")]
    Malformed,
    #[error("its pickle has the unsupported operation {0:#04x}")]
    Operation(u8),
    #[error("its pickle has more than the limit of {MAX_OPERATIONS} operations")]
    TooLarge,
}

pub struct Pickle<'a> {
    pub objects: Vec<Object<'a>>,
    pub root: Id,
}

impl<'a> Pickle<'a> {
    /// Reads one pickle from the start of `bytes`, and leaves them at its end.
    pub fn parse(bytes: &mut &'a [u8]) -> Result<Self, PickleError> {
        let mut machine = Machine { rest: bytes, ..Machine::default() };
        for _ in 0..MAX_OPERATIONS {
            match machine.take(1)?[0] {
                b'.' => {
                    *bytes = machine.rest;
                    return Ok(Self { root: machine.pop()?, objects: machine.objects });
                }
                operation => machine.run(operation)?,
            }
        }
        Err(PickleError::TooLarge)
    }

    pub fn items(&self, id: Id) -> &[Id] {
        if let Object::Sequence(items) = &self.objects[id] { items } else { &[] }
    }

    pub fn count(&self, id: Id) -> Option<usize> {
        if let Object::Integer(number) = self.objects[id] { number.try_into().ok() } else { None }
    }

    /// Of text, or of a global.
    pub fn name(&self, id: Id) -> Option<&'a [u8]> {
        if let Object::Text(name) | Object::Global(name) = self.objects[id] { Some(name) } else { None }
    }
}

#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    objects: Vec<Object<'a>>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

impl<'a> Machine<'a> {
    fn take(&mut self, len: usize) -> Result<&'a [u8], PickleError> {
        self.rest.split_off(..len).ok_or(PickleError::Truncated)
    }

    fn unsigned(&mut self, width: usize) -> Result<usize, PickleError> {
        Ok(self.take(width)?.iter().rfold(0, |number, &byte| number << 8 | usize::from(byte)))
    }

    /// Bytes that follow their count.
    fn counted(&mut self, width: usize) -> Result<&'a [u8], PickleError> {
        let len = self.unsigned(width)?;
        self.take(len)
    }

    fn line(&mut self) -> Result<&'a [u8], PickleError> {
        let len = self.rest.iter().position(|&byte| byte == b'\n').ok_or(PickleError::Truncated)?;
        Ok(&self.take(len + 1)?[..len])
    }

    fn pop(&mut self) -> Result<Id, PickleError> {
        self.stack.pop().ok_or(PickleError::Malformed)
    }

    fn pop_last(&mut self, count: usize) -> Result<Vec<Id>, PickleError> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).ok_or(PickleError::Malformed)?))
    }

    fn pop_marked(&mut self) -> Result<Vec<Id>, PickleError> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.pop_last(count.ok_or(PickleError::Malformed)?)
    }

    fn top(&self) -> Result<Id, PickleError> {
        self.stack.last().copied().ok_or(PickleError::Malformed)
    }

    /// Takes a callable, its arguments, and `ignored` more from the stack.
    fn call(&mut self, ignored: usize) -> Result<Object<'a>, PickleError> {
        let parts = self.pop_last(2 + ignored)?;
        Ok(Object::Instance { call: Some([parts[0], parts[1]]), keys_and_values: Vec::new(), state: None })
    }

    fn run(&mut self, operation: u8) -> Result<(), PickleError> {
        let signed = |bytes: &[u8]| match bytes {
            [.., last] if bytes.len() <= 8 => Object::Integer(
                bytes.iter().rfold(i64::from(*last as i8) >> 8, |number, &byte| number << 8 | i64::from(byte)),
            ),
            _ => Object::Opaque,
        };
        let made = match operation {
            b'N' | 0x88 | 0x89 => Object::Opaque,
            b'G' => self.take(8).map(|_| Object::Opaque)?,
            b'K' => Object::Integer(self.unsigned(1)? as i64),
            b'M' => Object::Integer(self.unsigned(2)? as i64),
            b'J' => signed(self.take(4)?),
            0x8a => signed(self.counted(1)?),
            0x8b => signed(self.counted(4)?),
            b'U' | b'C' | 0x8c => Object::Text(self.counted(1)?),
            b'T' | b'B' | b'X' => Object::Text(self.counted(4)?),
            0x8d | 0x8e | 0x96 => Object::Text(self.counted(8)?),
            b'c' => Object::Global(self.line().and_then(|_module| self.line())?),
            0x93 => match self.pop_last(2).map(|names| &self.objects[names[1]])? {
                Object::Text(name) => Object::Global(name),
                _ => return Err(PickleError::Malformed),
            },
            b')' | b']' | 0x8f => Object::Sequence(Vec::new()),
            0x85..=0x87 => Object::Sequence(self.pop_last(usize::from(operation - 0x84))?),
            b't' | b'l' | 0x91 => Object::Sequence(self.pop_marked()?),
            b'}' => Object::Instance { call: None, keys_and_values: Vec::new(), state: None },
            b'R' | 0x81 => self.call(0)?,
            0x92 => self.call(1)?,
            b'o' => self.pop_marked().map(|_| Object::Opaque)?,
            b'Q' => Object::Persistent(self.pop()?),
            _ => return self.rearrange(operation),
        };
        self.stack.push(self.objects.len());
        self.objects.push(made);
        Ok(())
    }

    /// The operations that make no object.
    fn rearrange(&mut self, operation: u8) -> Result<(), PickleError> {
        match operation {
            0x80 => _ = self.take(1)?,
            0x95 => _ = self.take(8)?,
            b'(' => self.marks.push(self.stack.len()),
            b'0' => _ = self.pop()?,
            b'1' => _ = self.pop_marked()?,
            b'2' => self.stack.push(self.top()?),
            b'q' | b'r' | 0x94 => {
                let key = if operation == 0x94 {
                    self.memo.len()
                } else {
                    self.unsigned(if operation == b'q' { 1 } else { 4 })?
                };
                self.memo.insert(key, self.top()?);
            }
            b'h' | b'j' => {
                let key = self.unsigned(if operation == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).ok_or(PickleError::Malformed)?);
            }
            b'a' | b's' | b'b' | b'e' | b'u' | 0x90 => {
                let added = match operation {
                    b'a' | b'b' => self.pop_last(1)?,
                    b's' => self.pop_last(2)?,
                    _ => self.pop_marked()?,
                };
                let target = self.top()?;
                match (operation, &mut self.objects[target]) {
                    (b'b', Object::Instance { state, .. }) => *state = Some(added[0]),
                    (b's' | b'u', Object::Instance { keys_and_values, .. }) => keys_and_values.extend(added),
                    (b'a' | b'e' | 0x90, Object::Sequence(items)) => items.extend(added),
                    _ => {}
                }
            }
            _ => return Err(PickleError::Operation(operation)),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn error(mut bytes: &[u8]) -> Option<PickleError> {
        Pickle::parse(&mut bytes).err()
    }

    #[test]
    fn a_call_is_only_recorded() {
        let pickle = Pickle::parse(&mut &b"\x80\x02cos\nsystem\nJ\xfe\xff\xff\xff\x85R."[..]).unwrap();
        let call = Object::Instance { call: Some([0, 2]), keys_and_values: Vec::new(), state: None };
        assert_eq!(pickle.objects, [Object::Global(b"system"), Object::Integer(-2), Object::Sequence(vec![1]), call]);
    }

    #[test]
    fn each_malformation_has_its_own_error() {
        assert_eq!(error(b"X\xff\xff\xff\xffab"), Some(PickleError::Truncated));
        assert_eq!(error(b"h\x05."), Some(PickleError::Malformed));
        assert_eq!(error(b"\xff"), Some(PickleError::Operation(0xff)));
        assert_eq!(error(&vec![b'('; MAX_OPERATIONS]), Some(PickleError::TooLarge));
    }
}
