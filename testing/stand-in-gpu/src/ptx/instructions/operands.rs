//! An instruction's operands, as places in a frame.

use anyhow::{Context, Result, bail, ensure};

use crate::ptx::frame::{Predicate, Slot, Source};
use crate::ptx::linker::Linker;
use crate::ptx::scope::Scope;
use crate::ptx::syntax::{Instruction, Operand};

/// Older kernels look for an abort once in this many spins, which would take minutes here.
const SPINS_BEFORE_ABORT_CHECK: [u64; 2] = [999_999, 1_000_000];
const FEWER_SPINS: u64 = 2000;

pub struct Operands<'a> {
    instruction: &'a Instruction<'a>,
    scope: &'a Scope<'a>,
    linker: &'a mut Linker,
    module: usize,
}

pub struct Address {
    pub base: Source,
    pub offset: u64,
}

impl<'a> Operands<'a> {
    pub fn new(
        instruction: &'a Instruction,
        scope: &'a Scope,
        linker: &'a mut Linker,
        module: usize,
    ) -> Self {
        Self {
            instruction,
            scope,
            linker,
            module,
        }
    }

    pub fn len(&self) -> usize {
        self.instruction.operands.len()
    }

    pub fn get(&self, index: usize) -> Result<&'a Operand<'a>> {
        let operands = &self.instruction.operands;
        operands.get(index).context("an operand is missing")
    }

    pub fn guard(&self) -> Result<Predicate> {
        let guard = self.instruction.guard.as_ref();
        self.predicate_of(guard.unwrap_or(&Operand::Number(1)))
    }

    pub fn predicate(&self, index: usize) -> Result<Predicate> {
        self.predicate_of(self.get(index)?)
    }

    pub fn label(&self, index: usize) -> Result<usize> {
        let Operand::Name(label) = self.get(index)? else {
            bail!("it needs a label");
        };
        Ok(*self.scope.labels.get(label).context("no such label")?)
    }

    pub fn result(&self, index: usize) -> Result<Slot> {
        self.slot_of(self.get(index)?)
    }

    /// A vector's registers, or a single one.
    pub fn results(&self, index: usize) -> Result<Vec<Slot>> {
        let elements = self.elements(index)?.iter();
        elements.map(|element| self.slot_of(element)).collect()
    }

    pub fn source(&mut self, index: usize) -> Result<Source> {
        self.source_of(self.get(index)?)
    }

    /// A vector's values, or a single one.
    pub fn sources(&mut self, index: usize) -> Result<Vec<Source>> {
        let elements = self.elements(index)?.iter();
        elements.map(|element| self.source_of(element)).collect()
    }

    /// All that follow the result.
    pub fn inputs<const N: usize>(&mut self) -> Result<[Source; N]> {
        let inputs: Result<Vec<_>> = (1..self.len()).map(|index| self.source(index)).collect();
        let inputs = inputs?.try_into().ok();
        inputs.with_context(|| format!("it needs {N} inputs"))
    }

    /// What stands in brackets, or any value.
    pub fn address(&mut self, index: usize) -> Result<Address> {
        let (name, offset) = match *self.get(index)? {
            Operand::Address(name, offset) => (name, offset.cast_unsigned()),
            Operand::Name(name) => (name, 0),
            _ => {
                let base = self.source(index)?;
                return Ok(Address { base, offset: 0 });
            }
        };
        Ok(match self.scope.variables.get(name) {
            Some(&(special, start)) => Address {
                base: Source::Register(special as Slot),
                offset: offset.wrapping_add(start as u64),
            },
            None => Address {
                base: self.source_of(&Operand::Name(name))?,
                offset,
            },
        })
    }

    pub fn callee(&mut self) -> Result<Source> {
        let has_values =
            |operand: &Operand| matches!(operand, Operand::List(list) if !list.is_empty());
        ensure!(
            !self.instruction.operands.iter().any(has_values),
            "the interpreter passes no arguments. In NCCL, only a failed assertion has any"
        );
        self.source(0)
    }

    fn elements(&self, index: usize) -> Result<&'a [Operand<'a>]> {
        Ok(match self.get(index)? {
            Operand::List(elements) => elements,
            single => std::slice::from_ref(single),
        })
    }

    fn slot_of(&self, operand: &Operand) -> Result<Slot> {
        let (Operand::Name(name) | Operand::Not(name)) = operand else {
            bail!("it needs a register");
        };
        let slot = self.scope.registers.get(name);
        Ok(*slot.with_context(|| format!("{name} is no register"))?)
    }

    fn predicate_of(&self, operand: &Operand) -> Result<Predicate> {
        Ok(match operand {
            Operand::Number(value) => Predicate::constant(*value != 0),
            _ => Predicate {
                slot: self.slot_of(operand)?,
                is_negated: matches!(operand, Operand::Not(_)),
            },
        })
    }

    fn source_of(&mut self, operand: &Operand) -> Result<Source> {
        let is_comparison = self.instruction.opcode[0] == "setp";
        let value = match *operand {
            Operand::Number(spins)
                if is_comparison && SPINS_BEFORE_ABORT_CHECK.contains(&spins) =>
            {
                FEWER_SPINS
            }
            Operand::Number(value) => value,
            // Only NCCL's profiler reads the time.
            Operand::Name("%globaltimer") => 0,
            Operand::Name(name) if !self.scope.registers.contains_key(name) => {
                self.linker.address(self.module, name)?
            }
            _ => return self.slot_of(operand).map(Source::Register),
        };
        Ok(Source::Constant(self.linker.constant(value)))
    }
}
