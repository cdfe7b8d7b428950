//! Gives functions and variables their addresses, and compiles each function at its first call.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};

use super::frame::{Register, STATIC_SHARED, WARP_SIZE};
use super::instructions::{self, Instruction, Operation};
use super::library::{Definition, Library};
use super::scope::Scope;
use super::syntax::{self, Operand, Statement};

/// The most that is given to one variable.
const LARGEST_VARIABLE: usize = 1 << 24;

/// A function's address, as a kernel sees it. Zero stays free to mean none.
pub type FunctionId = usize;

pub type Code = Rc<[Instruction]>;

pub struct Linker {
    library: &'static Library,
    functions: Vec<(Definition, Option<Code>)>,
    addresses: HashMap<Definition, u64>,
    shared_end: usize,
    constants: HashMap<u64, &'static Register>,
}

impl Linker {
    pub fn new(library: &'static Library) -> Self {
        Self {
            library,
            functions: Vec::new(),
            addresses: HashMap::new(),
            shared_end: 0,
            constants: HashMap::new(),
        }
    }

    pub fn kernel(&mut self, name: &str) -> Result<FunctionId> {
        let kernel = self.library.kernel(name).context("no such kernel")?;
        Ok(self.place(kernel.definition)? as FunctionId)
    }

    pub fn code(&mut self, function: FunctionId) -> Result<Code> {
        let index = function.wrapping_sub(1);
        match self.functions.get(index) {
            Some((_, Some(code))) => Ok(code.clone()),
            Some(&(definition, None)) => {
                let code = self.compile(definition)?;
                Ok(self.functions[index].1.insert(code).clone())
            }
            None => bail!("a kernel called {function:#x}, which is no function"),
        }
    }

    pub fn constant(&mut self, value: u64) -> &'static Register {
        let make = || &*Box::leak(Box::new([value; WARP_SIZE]));
        self.constants.entry(value).or_insert_with(make)
    }

    /// In its own state space: that of a shared variable is an offset.
    pub fn address(&mut self, module: usize, name: &str) -> Result<u64> {
        let definition = self.library.find(module, name);
        self.place(definition.with_context(|| format!("{name} is not defined"))?)
    }

    fn place(&mut self, definition: Definition) -> Result<u64> {
        if let Some(&address) = self.addresses.get(&definition) {
            return Ok(address);
        } else if definition.is_function {
            self.functions.push((definition, None));
            return Ok(self.remember(definition, self.functions.len()));
        }
        let mut room = Vec::new();
        let variable = syntax::variable(self.library.text(definition, &mut room)?);
        let variable = variable.expect("the library has read it before");
        let name = variable.name;
        if variable.is("shared") && variable.count.is_none() {
            return Ok(self.remember(definition, STATIC_SHARED));
        }
        let size = variable.size().filter(|&size| size <= LARGEST_VARIABLE);
        let size = size.with_context(|| format!("{name} has no usable size"))?;
        if variable.is("shared") {
            let start = self.shared_end.next_multiple_of(128);
            ensure!(start + size <= STATIC_SHARED, "too much shared memory");
            self.shared_end = start + size;
            return Ok(self.remember(definition, start));
        }
        let memory = vec![0u128; size.div_ceil(16)].leak();
        let address = self.remember(definition, memory.as_mut_ptr().expose_provenance());
        let element = variable
            .element_size()
            .filter(|size| (1..=8).contains(size));
        let elements =
            zerocopy::IntoBytes::as_mut_bytes(memory).chunks_exact_mut(element.unwrap_or(1));
        for (element, value) in elements.zip(&variable.values) {
            let value = match value {
                Operand::Number(number) => *number,
                Operand::Name(name) => self.address(definition.module, name)?,
                _ => bail!("{name} has a value that is neither a number nor a name"),
            };
            element.copy_from_slice(&value.to_le_bytes()[..element.len()]);
        }
        Ok(address)
    }

    fn remember(&mut self, definition: Definition, address: usize) -> u64 {
        self.addresses.insert(definition, address as u64);
        address as u64
    }

    fn compile(&mut self, definition: Definition) -> Result<Code> {
        let mut room = Vec::new();
        let signature = syntax::signature(self.library.text(definition, &mut room)?);
        let signature = signature.expect("the library has read it before");
        let name = || signature.name.to_owned();
        let statements = syntax::body(signature.body.unwrap_or_default()).with_context(name)?;
        let kernel = self.library.kernel(signature.name);
        let scope = Scope::new(&statements, kernel).with_context(name)?;
        let code = statements.iter().filter_map(|statement| match statement {
            Statement::Instruction(instruction) => Some(instructions::compile(
                instruction,
                &scope,
                self,
                definition.module,
            )),
            Statement::Unknown(text) => {
                let operation = Operation::Unsupported("it cannot be parsed".into());
                Some(Instruction::unguarded(text, operation))
            }
            Statement::Label(_) | Statement::Declaration(_) => None,
        });
        let end = Instruction::unguarded("}", Operation::Return);
        Ok(code.chain([end]).collect())
    }
}
