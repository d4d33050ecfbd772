//! Python's pickle format as plain data. Nothing is imported or called: a call becomes a record of
//! what would have been called, and with what.

use std::collections::HashMap;

const MAX_OPERATIONS: usize = 4_000_000;

/// An index into [`Pickle::objects`]. Objects refer to each other by index, because they may form cycles.
pub type Id = usize;

/// The opcodes, under their names in Python's `pickle` module.
mod op {
    pub const MARK: u8 = b'(';
    pub const STOP: u8 = b'.';
    pub const POP: u8 = b'0';
    pub const POP_MARK: u8 = b'1';
    pub const DUP: u8 = b'2';
    pub const BININT: u8 = b'J';
    pub const BININT1: u8 = b'K';
    pub const BININT2: u8 = b'M';
    pub const NONE: u8 = b'N';
    pub const BINPERSID: u8 = b'Q';
    pub const REDUCE: u8 = b'R';
    pub const BINSTRING: u8 = b'T';
    pub const SHORT_BINSTRING: u8 = b'U';
    pub const BINUNICODE: u8 = b'X';
    pub const APPEND: u8 = b'a';
    pub const BUILD: u8 = b'b';
    pub const GLOBAL: u8 = b'c';
    pub const EMPTY_DICT: u8 = b'}';
    pub const APPENDS: u8 = b'e';
    pub const BINGET: u8 = b'h';
    pub const LONG_BINGET: u8 = b'j';
    pub const LIST: u8 = b'l';
    pub const EMPTY_LIST: u8 = b']';
    pub const OBJ: u8 = b'o';
    pub const BINPUT: u8 = b'q';
    pub const LONG_BINPUT: u8 = b'r';
    pub const SETITEM: u8 = b's';
    pub const TUPLE: u8 = b't';
    pub const EMPTY_TUPLE: u8 = b')';
    pub const SETITEMS: u8 = b'u';
    pub const BINFLOAT: u8 = b'G';
    pub const BINBYTES: u8 = b'B';
    pub const SHORT_BINBYTES: u8 = b'C';
    pub const PROTO: u8 = 0x80;
    pub const NEWOBJ: u8 = 0x81;
    pub const TUPLE1: u8 = 0x85;
    pub const TUPLE2: u8 = 0x86;
    pub const TUPLE3: u8 = 0x87;
    pub const NEWTRUE: u8 = 0x88;
    pub const NEWFALSE: u8 = 0x89;
    pub const LONG1: u8 = 0x8a;
    pub const LONG4: u8 = 0x8b;
    pub const SHORT_BINUNICODE: u8 = 0x8c;
    pub const BINUNICODE8: u8 = 0x8d;
    pub const BINBYTES8: u8 = 0x8e;
    pub const EMPTY_SET: u8 = 0x8f;
    pub const ADDITEMS: u8 = 0x90;
    pub const FROZENSET: u8 = 0x91;
    pub const NEWOBJ_EX: u8 = 0x92;
    pub const STACK_GLOBAL: u8 = 0x93;
    pub const MEMOIZE: u8 = 0x94;
    pub const FRAME: u8 = 0x95;
    pub const BYTEARRAY8: u8 = 0x96;
}

#[derive(Debug, PartialEq)]
pub enum Object<'a> {
    Integer(i64),
    Float(f64),
    Bool(bool),
    Text(&'a [u8]),
    /// A class or function, by its name without the module.
    Global(&'a [u8]),
    /// A list, tuple or set.
    Sequence(Vec<Id>),
    /// A dictionary, or what a call would have made.
    Instance {
        /// The callable and its arguments.
        call: Option<[Id; 2]>,
        keys_and_values: Vec<Id>,
        state: Option<Id>,
    },
    /// Something stored outside the pickle, and what identifies it.
    Persistent(Id),
    /// `None`, or a value that nothing is read from.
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
            let opcode = machine.take(1)?[0];
            if opcode == op::STOP {
                *bytes = machine.rest;
                return Ok(Self { root: machine.pop()?, objects: machine.objects });
            }
            machine.run(opcode)?;
        }
        Err(PickleError::TooLarge)
    }

    /// The items of a sequence. Any other object has none.
    pub fn items(&self, id: Id) -> &[Id] {
        if let Object::Sequence(items) = &self.objects[id] { items } else { &[] }
    }

    /// The value of an integer that is not negative.
    pub fn unsigned(&self, id: Id) -> Option<usize> {
        if let Object::Integer(number) = self.objects[id] { number.try_into().ok() } else { None }
    }

    /// The content of a text, or the name of a global.
    pub fn name(&self, id: Id) -> Option<&'a [u8]> {
        if let Object::Text(name) | Object::Global(name) = self.objects[id] { Some(name) } else { None }
    }
}

/// A little-endian integer in two's complement.
pub fn signed_integer(bytes: &[u8]) -> Object<'static> {
    match bytes {
        [.., last] if bytes.len() <= 8 => {
            let sign = i64::from(*last as i8) >> 8;
            Object::Integer(bytes.iter().rfold(sign, |number, &byte| number << 8 | i64::from(byte)))
        }
        _ => Object::Opaque,
    }
}

/// The stack machine that a pickle is a program for.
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

    /// Bytes that follow their length, which is `width` bytes wide.
    fn length_prefixed(&mut self, width: usize) -> Result<&'a [u8], PickleError> {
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
        let start = self.stack.len().checked_sub(count).ok_or(PickleError::Malformed)?;
        Ok(self.stack.split_off(start))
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

    fn run(&mut self, opcode: u8) -> Result<(), PickleError> {
        let object = match opcode {
            op::NONE => Object::Opaque,
            op::NEWTRUE | op::NEWFALSE => Object::Bool(opcode == op::NEWTRUE),
            op::BINFLOAT => {
                Object::Float(f64::from_be_bytes(*self.take(8)?.first_chunk().ok_or(PickleError::Truncated)?))
            }
            op::BININT1 => Object::Integer(self.unsigned(1)? as i64),
            op::BININT2 => Object::Integer(self.unsigned(2)? as i64),
            op::BININT => signed_integer(self.take(4)?),
            op::LONG1 => signed_integer(self.length_prefixed(1)?),
            op::LONG4 => signed_integer(self.length_prefixed(4)?),
            op::SHORT_BINSTRING | op::SHORT_BINBYTES | op::SHORT_BINUNICODE => Object::Text(self.length_prefixed(1)?),
            op::BINSTRING | op::BINBYTES | op::BINUNICODE => Object::Text(self.length_prefixed(4)?),
            op::BINUNICODE8 | op::BINBYTES8 | op::BYTEARRAY8 => Object::Text(self.length_prefixed(8)?),
            op::GLOBAL => {
                let _module = self.line()?;
                Object::Global(self.line()?)
            }
            op::STACK_GLOBAL => {
                let module_and_name = self.pop_last(2)?;
                let Object::Text(name) = self.objects[module_and_name[1]] else { return Err(PickleError::Malformed) };
                Object::Global(name)
            }
            op::EMPTY_TUPLE | op::EMPTY_LIST | op::EMPTY_SET => Object::Sequence(Vec::new()),
            op::TUPLE1 => Object::Sequence(self.pop_last(1)?),
            op::TUPLE2 => Object::Sequence(self.pop_last(2)?),
            op::TUPLE3 => Object::Sequence(self.pop_last(3)?),
            op::TUPLE | op::LIST | op::FROZENSET => Object::Sequence(self.pop_marked()?),
            op::EMPTY_DICT => Object::Instance { call: None, keys_and_values: Vec::new(), state: None },
            op::REDUCE | op::NEWOBJ => self.call(0)?,
            op::NEWOBJ_EX => self.call(1)?,
            op::OBJ => {
                self.pop_marked()?;
                Object::Opaque
            }
            op::BINPERSID => Object::Persistent(self.pop()?),
            _ => return self.run_without_new_object(opcode),
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Ok(())
    }

    fn run_without_new_object(&mut self, opcode: u8) -> Result<(), PickleError> {
        match opcode {
            op::PROTO => _ = self.take(1)?,
            op::FRAME => _ = self.take(8)?,
            op::MARK => self.marks.push(self.stack.len()),
            op::POP => _ = self.pop()?,
            op::POP_MARK => _ = self.pop_marked()?,
            op::DUP => self.stack.push(self.top()?),
            op::BINPUT | op::LONG_BINPUT | op::MEMOIZE => {
                let key = match opcode {
                    op::BINPUT => self.unsigned(1)?,
                    op::LONG_BINPUT => self.unsigned(4)?,
                    _ => self.memo.len(),
                };
                self.memo.insert(key, self.top()?);
            }
            op::BINGET | op::LONG_BINGET => {
                let key = self.unsigned(if opcode == op::BINGET { 1 } else { 4 })?;
                let id = self.memo.get(&key).ok_or(PickleError::Malformed)?;
                self.stack.push(*id);
            }
            op::APPEND | op::APPENDS | op::ADDITEMS | op::SETITEM | op::SETITEMS | op::BUILD => self.fill(opcode)?,
            _ => return Err(PickleError::Operation(opcode)),
        }
        Ok(())
    }

    /// Moves items or a state from the stack into the object below them.
    fn fill(&mut self, opcode: u8) -> Result<(), PickleError> {
        let added = match opcode {
            op::APPEND | op::BUILD => self.pop_last(1)?,
            op::SETITEM => self.pop_last(2)?,
            _ => self.pop_marked()?,
        };
        let target = self.top()?;
        match (opcode, &mut self.objects[target]) {
            (op::BUILD, Object::Instance { state, .. }) => *state = Some(added[0]),
            (op::SETITEM | op::SETITEMS, Object::Instance { keys_and_values, .. }) => keys_and_values.extend(added),
            (op::APPEND | op::APPENDS | op::ADDITEMS, Object::Sequence(items)) => items.extend(added),
            _ => {}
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
