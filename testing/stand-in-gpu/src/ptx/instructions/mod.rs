//! What each instruction does. These are the ones that NCCL's kernels reach when they move bytes
//! and sum 32-bit floats or integers. Any other is an error once a thread comes to it.

mod arithmetic;
mod memory;
mod operands;

use anyhow::{Result, bail};

use super::frame::{Frame, Predicate, Slot, Source, Threads};
use super::linker::Linker;
use super::scope::Scope;
use super::syntax;
use operands::Operands;

pub struct Instruction {
    pub guard: Predicate,
    pub operation: Operation,
    pub text: Box<str>,
}

/// Carries out an instruction for some of a warp's threads.
pub type Action = Box<dyn Fn(&mut Frame, Threads)>;

pub enum Operation {
    /// Anything after which the threads simply go on.
    Compute(Action),
    Branch(usize),
    /// Of a function without parameters or result.
    Call(Source),
    Return,
    /// Waits for those of the warp's threads that are `members`.
    WarpSync {
        members: Source,
        vote: Option<Vote>,
    },
    /// Waits for `count` threads of the block, or for all.
    Barrier {
        id: Source,
        count: Option<Source>,
        vote: Option<Vote>,
    },
    /// With the reason.
    Unsupported(String),
}

/// What threads that meet learn of each other's predicates.
#[derive(Clone, Copy)]
pub struct Vote {
    pub question: Question,
    pub predicate: Predicate,
    pub result: Slot,
}

#[derive(Clone, Copy)]
pub enum Question {
    Any,
    All,
    Which,
    HowMany,
}

impl Instruction {
    pub fn unguarded(text: &str, operation: Operation) -> Self {
        Self {
            guard: Predicate::constant(true),
            operation,
            text: text.into(),
        }
    }
}

pub fn compile(
    instruction: &syntax::Instruction,
    scope: &Scope,
    linker: &mut Linker,
    module: usize,
) -> Instruction {
    let mut operands = Operands::new(instruction, scope, linker, module);
    let (guard, operation) = match operands.guard() {
        Ok(guard) => (guard, operation(&instruction.opcode, &mut operands)),
        Err(error) => (Predicate::constant(true), Err(error)),
    };
    Instruction {
        guard,
        operation: operation.unwrap_or_else(|error| Operation::Unsupported(error.to_string())),
        text: instruction.text.into(),
    }
}

fn operation(opcode: &[&str], operands: &mut Operands) -> Result<Operation> {
    Ok(match opcode {
        ["bra", ..] => Operation::Branch(operands.label(0)?),
        ["ret", ..] => Operation::Return,
        ["call", ..] => Operation::Call(operands.callee()?),
        ["bar", "warp", "sync"] => Operation::WarpSync {
            members: operands.source(0)?,
            vote: None,
        },
        ["vote", "sync", question, _] => Operation::WarpSync {
            members: operands.source(2)?,
            vote: Some(vote(question, 1, operands)?),
        },
        ["bar" | "barrier", "sync", ..] => Operation::Barrier {
            id: operands.source(0)?,
            count: (operands.len() == 2)
                .then(|| operands.source(1))
                .transpose()?,
            vote: None,
        },
        ["bar" | "barrier", "red", question, ..] => Operation::Barrier {
            id: operands.source(1)?,
            count: (operands.len() == 4)
                .then(|| operands.source(2))
                .transpose()?,
            vote: Some(vote(question, operands.len() - 1, operands)?),
        },
        [
            "ld" | "st" | "atom" | "red" | "cvta" | "fence" | "membar",
            ..,
        ] => Operation::Compute(memory::action(opcode, operands)?),
        ["trap"] => bail!("it traps"),
        _ => Operation::Compute(arithmetic::action(opcode, operands)?),
    })
}

fn vote(question: &str, predicate: usize, operands: &Operands) -> Result<Vote> {
    Ok(Vote {
        question: match question {
            "any" | "or" => Question::Any,
            "all" | "and" => Question::All,
            "ballot" => Question::Which,
            "popc" => Question::HowMany,
            _ => return unknown(),
        },
        predicate: operands.predicate(predicate)?,
        result: operands.result(0)?,
    })
}

fn unknown<T>() -> Result<T> {
    bail!("the interpreter lacks it")
}

/// An operand's type. A float is moved as its bits.
#[derive(Clone, Copy)]
struct Type {
    bits: u32,
    mask: u64,
    /// The sign bit; zero for a type without one.
    sign: u64,
}

impl Type {
    fn named(name: &str) -> Result<Self> {
        let Some((kind @ ("b" | "u" | "s" | "f"), bits @ ("8" | "16" | "32" | "64"))) =
            name.split_at_checked(1)
        else {
            return unknown();
        };
        let bits = bits.parse()?;
        Ok(Self {
            bits,
            mask: u64::MAX >> (64 - bits),
            sign: u64::from(kind == "s") << (bits - 1),
        })
    }

    fn integer(name: &str) -> Result<Self> {
        match name.starts_with('f') {
            true => unknown(),
            false => Self::named(name),
        }
    }

    /// An unsigned number that sorts as the value does.
    fn rank(self, value: u64) -> u64 {
        value & self.mask ^ self.sign
    }

    /// The value in 64 bits.
    fn extend(self, value: u64) -> u64 {
        self.rank(value).wrapping_sub(self.sign)
    }

    fn exact(self, value: u64) -> i128 {
        i128::from(self.rank(value)) - i128::from(self.sign)
    }
}
