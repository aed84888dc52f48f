//! Reads a pickle as data. Nothing that it names is looked up or called: a call is only noted, with its arguments.
#![forbid(unsafe_code)]

use rustc_hash::FxHashMap;

/// A tensor takes about a dozen values.
const MOST_VALUES: usize = 5_000_000;

/// A value's position. Values refer to each other by these, and may do so in circles.
pub type Id = u32;

#[derive(Debug)]
pub enum Value<'a> {
    /// `None`, a float, or an integer of over 64 bits.
    Other,
    Integer(i64),
    Text(&'a [u8]),
    /// A tuple, list or set.
    List(Vec<Id>),
    /// Keys and values by turns.
    Dict(Vec<Id>),
    /// A module and a name in it.
    Global(&'a str, &'a str),
    /// The result of a call, with the items that were set on it afterwards and the state that it was given.
    Object {
        function: Id,
        arguments: Id,
        items: Vec<Id>,
        state: Option<Id>,
    },
    /// A reference to something outside the pickle.
    Persistent(Id),
}

pub struct Pickle<'a> {
    values: Vec<Value<'a>>,
    pub root: Id,
}

impl<'a> std::ops::Index<Id> for Pickle<'a> {
    type Output = Value<'a>;

    fn index(&self, id: Id) -> &Value<'a> {
        &self.values[id as usize]
    }
}

struct Machine<'a> {
    rest: &'a [u8],
    values: Vec<Value<'a>>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: FxHashMap<u32, Id>,
}

const DAMAGED: &str = "has a damaged pickle";

impl<'a> Pickle<'a> {
    /// Reads the binary protocols, 2 to 5. `check` is shown each global. Errors complete a sentence about the file.
    pub fn read(bytes: &'a [u8], check: impl Fn(&str, &str) -> Result<(), String>) -> Result<Self, String> {
        let (values, stack, marks, memo) = Default::default();
        let mut machine = Machine { rest: bytes, values, stack, marks, memo };
        loop {
            let code = machine.take(1).ok_or(DAMAGED)?[0];
            if code == b'.' {
                return Ok(Self { root: machine.stack.pop().ok_or(DAMAGED)?, values: machine.values });
            }
            let Some(value) = machine.step(code) else { return Err(format!("{DAMAGED}, at the opcode {code:#04x}")) };
            if let Some(Value::Global(module, name)) = value {
                check(module, name)?;
            }
            machine.stack.extend(value.as_ref().map(|_| machine.values.len() as Id));
            machine.values.extend(value);
            if machine.values.len() + machine.marks.len() > MOST_VALUES || machine.memo.len() > MOST_VALUES {
                return Err(format!("has a pickle with more than the limit of {MOST_VALUES} values"));
            }
        }
    }
}

impl<'a> Machine<'a> {
    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..len)
    }

    /// A little-endian number of so many bytes.
    fn number(&mut self, len: usize) -> Option<u64> {
        Some(self.take(len)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// Bytes that follow their count, which has this length.
    fn counted(&mut self, len: usize) -> Option<&'a [u8]> {
        let count = self.number(len)?;
        self.take(count.try_into().ok()?)
    }

    fn line(&mut self) -> Option<&'a str> {
        let line = self.take(self.rest.iter().position(|byte| *byte == b'\n')? + 1)?;
        std::str::from_utf8(&line[..line.len() - 1]).ok()
    }

    fn pop(&mut self, count: usize) -> Option<Vec<Id>> {
        Some(self.stack.split_off(self.stack.len().checked_sub(count)?))
    }

    fn pop_to_mark(&mut self) -> Option<Vec<Id>> {
        let mark = self.marks.pop()?;
        self.pop(self.stack.len().checked_sub(mark)?)
    }

    fn pop_name(&mut self) -> Option<&'a str> {
        let Value::Text(text) = self.values[self.stack.pop()? as usize] else { return None };
        std::str::from_utf8(text).ok()
    }

    /// Carries out an opcode, and returns the value that it makes, if any. `None` if it is invalid.
    fn step(&mut self, code: u8) -> Option<Option<Value<'a>>> {
        Some(Some(match code {
            b'N' => Value::Other,
            b'G' => self.take(8).map(|_| Value::Other)?,
            0x88 | 0x89 => Value::Integer(i64::from(code == 0x88)),
            b'K' => Value::Integer(self.number(1)? as i64),
            b'M' => Value::Integer(self.number(2)? as i64),
            b'J' => Value::Integer(i64::from(self.number(4)? as i32)),
            0x8a | 0x8b => match self.counted(if code == 0x8a { 1 } else { 4 })? {
                [] => Value::Integer(0),
                [low @ .., high] if low.len() < 8 => {
                    Value::Integer(low.iter().rev().fold(i64::from(*high as i8), |it, &byte| it << 8 | i64::from(byte)))
                }
                _ => Value::Other,
            },
            b'U' | b'C' | 0x8c => Value::Text(self.counted(1)?),
            b'T' | b'B' | b'X' => Value::Text(self.counted(4)?),
            0x8d | 0x8e | 0x96 => Value::Text(self.counted(8)?),
            b')' | b']' | 0x8f => Value::List(Vec::new()),
            0x85..=0x87 => Value::List(self.pop(usize::from(code - 0x84))?),
            b't' | b'l' | 0x91 => Value::List(self.pop_to_mark()?),
            b'}' => Value::Dict(Vec::new()),
            b'd' => Value::Dict(self.pop_to_mark()?),
            b'c' | b'i' => Value::Global(self.line()?, self.line()?),
            0x93 => self.pop_name().zip(self.pop_name()).map(|(name, module)| Value::Global(module, name))?,
            b'R' | 0x81 => {
                let (arguments, function) = self.stack.pop().zip(self.stack.pop())?;
                Value::Object { function, arguments, items: Vec::new(), state: None }
            }
            b'Q' => Value::Persistent(self.stack.pop()?),
            _ => return self.rearrange(code).map(|()| None),
        }))
    }

    /// Carries out an opcode that makes no value.
    fn rearrange(&mut self, code: u8) -> Option<()> {
        match code {
            0x80 => _ = self.take(1)?,
            0x95 => _ = self.take(8)?,
            b'(' => self.marks.push(self.stack.len()),
            b'0' => _ = self.stack.pop()?,
            b'1' => _ = self.pop_to_mark()?,
            b'q' | b'r' | 0x94 => {
                let key =
                    if code == 0x94 { self.memo.len() as u64 } else { self.number(if code == b'q' { 1 } else { 4 })? };
                self.memo.insert(key as u32, *self.stack.last()?);
            }
            b'h' | b'j' => {
                let key = self.number(if code == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&(key as u32))?);
            }
            b'b' => {
                let new = self.stack.pop()?;
                let Value::Object { state, .. } = &mut self.values[*self.stack.last()? as usize] else { return None };
                *state = Some(new);
            }
            b'a' | b's' | b'e' | b'u' | 0x90 => {
                let new =
                    if let b'a' | b's' = code { self.pop(1 + usize::from(code == b's')) } else { self.pop_to_mark() }?;
                match &mut self.values[*self.stack.last()? as usize] {
                    Value::List(items) | Value::Dict(items) | Value::Object { items, .. } => items.extend(new),
                    _ => return None,
                }
            }
            _ => return None,
        }
        Some(())
    }
}
