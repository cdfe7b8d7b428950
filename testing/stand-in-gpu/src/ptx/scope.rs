//! What the names in one function mean.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};

use super::frame::{FIRST_FREE_SLOT, LOCAL, SLOTS, Slot, Special};
use super::library::Kernel;
use super::syntax::{Instruction, Operand, Statement};

const SPECIALS: [(&str, Special); 5] = [
    ("%tid.x", Special::Thread),
    ("%ntid.x", Special::BlockSize),
    ("%ctaid.x", Special::Block),
    ("%nctaid.x", Special::GridSize),
    ("_", Special::Spare),
];

#[derive(Default)]
pub struct Scope<'a> {
    /// The index of the instruction that follows each.
    pub labels: HashMap<&'a str, usize>,
    pub registers: HashMap<&'a str, Slot>,
    /// Local variables and parameters, as an offset from a special register.
    pub variables: HashMap<&'a str, (Special, usize)>,
}

/// The instructions that first and last name a register.
struct Life<'a> {
    name: &'a str,
    first: usize,
    last: usize,
    /// It is written before it is read, and no label lies within its life.
    is_temporary: bool,
}

impl<'a> Scope<'a> {
    pub fn new(statements: &[Statement<'a>], kernel: Option<&'a Kernel>) -> Result<Self> {
        let mut scope = Self::default();
        for (name, place) in kernel.iter().flat_map(|kernel| &kernel.parameters) {
            (scope.variables).insert(name, (Special::Arguments, place.start));
        }
        let specials = SPECIALS.map(|(name, special)| (name, special as Slot));
        scope.registers.extend(specials);

        let mut lives = Lives::default();
        let (mut index, mut local_end) = (0, 0usize);
        for statement in statements {
            match statement {
                Statement::Label(label) => {
                    let is_new = scope.labels.insert(label, index).is_none();
                    ensure!(is_new, "the label {label} stands twice");
                    lives.last_label = index;
                }
                Statement::Declaration(variable) if variable.is("local") => {
                    let start = local_end.next_multiple_of(16);
                    let size = variable.size().filter(|&size| size <= LOCAL - start);
                    local_end = start + size.context("too much local memory")?;
                    (scope.variables).insert(variable.name, (Special::Local, start));
                }
                Statement::Declaration(variable) if variable.is("reg") => {
                    lives.declared.push(variable.name);
                }
                Statement::Declaration(_) => {}
                Statement::Instruction(instruction) => {
                    lives.note(instruction, index);
                    index += 1;
                }
                Statement::Unknown(_) => index += 1,
            }
        }
        scope.place_registers(&lives.all)?;
        Ok(scope)
    }

    /// PTX names thousands of registers. Temporaries share slots, so that a warp fits in a cache.
    fn place_registers(&mut self, lives: &[Life<'a>]) -> Result<()> {
        let mut lent: Vec<(usize, Slot)> = Vec::new();
        let mut spare = Vec::new();
        let mut fresh = FIRST_FREE_SLOT..SLOTS;
        for life in lives {
            let ended = lent.extract_if(.., |(last, _)| *last < life.first);
            spare.extend(ended.map(|(_, slot)| slot));
            let reused = spare.pop_if(|_| life.is_temporary);
            let slot = reused.or_else(|| fresh.next());
            let slot = slot.context("too many registers")?;
            lent.extend(life.is_temporary.then_some((life.last, slot)));
            self.registers.insert(life.name, slot);
        }
        Ok(())
    }
}

#[derive(Default)]
struct Lives<'a> {
    /// In the order of their starts.
    all: Vec<Life<'a>>,
    places: HashMap<&'a str, usize>,
    /// Registers whose names lack a `%`.
    declared: Vec<&'a str>,
    last_label: usize,
}

impl<'a> Lives<'a> {
    fn note(&mut self, instruction: &Instruction<'a>, index: usize) {
        let Some((result, sources)) = instruction.operands.split_first() else {
            return self.mention_all(instruction.guard.iter(), index, false);
        };
        self.mention_all(instruction.guard.iter().chain(sources), index, false);
        // A guarded instruction may leave the old value.
        self.mention_all([result], index, instruction.guard.is_none());
    }

    fn mention_all<'b>(
        &mut self,
        operands: impl IntoIterator<Item = &'b Operand<'a>>,
        index: usize,
        is_written: bool,
    ) where
        'a: 'b,
    {
        for operand in operands {
            match operand {
                Operand::Name(name) => self.mention(name, index, is_written),
                Operand::Not(name) | Operand::Address(name, _) => self.mention(name, index, false),
                Operand::List(items) => self.mention_all(items, index, is_written),
                Operand::Number(_) => {}
            }
        }
    }

    fn mention(&mut self, name: &'a str, index: usize, is_written: bool) {
        // `nvcc` numbers its registers, which tells them from special ones such as `%laneid`.
        let is_numbered = name.starts_with('%') && name.ends_with(|c: char| c.is_ascii_digit());
        if !is_numbered && !self.declared.contains(&name) {
            return;
        }
        let place = *self.places.entry(name).or_insert_with(|| {
            self.all.push(Life {
                name,
                first: index,
                last: index,
                is_temporary: is_written,
            });
            self.all.len() - 1
        });
        let life = &mut self.all[place];
        life.last = index;
        life.is_temporary &= life.first >= self.last_label;
    }
}
