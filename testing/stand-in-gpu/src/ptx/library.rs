//! Where each function and variable is defined.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result};

use super::fatbin::Module;
use super::syntax::{self, Signature};

/// How a line starts that defines something at the top of a module. Shared memory that is sized at
/// launch is only ever declared.
const OPENINGS: [&str; 8] = [
    ".visible ",
    ".weak ",
    ".entry ",
    ".func ",
    ".global ",
    ".const ",
    ".shared ",
    ".extern .shared ",
];

pub struct Library {
    /// As in `sm_90`.
    pub architecture: u32,
    modules: Vec<Module>,
    /// By the module that has a name to itself, if one does.
    definitions: HashMap<(Option<usize>, String), Definition>,
    kernels: HashMap<String, Kernel>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Definition {
    pub module: usize,
    /// In the module's text.
    offset: usize,
    pub is_function: bool,
}

pub struct Kernel {
    pub name: String,
    pub definition: Definition,
    /// Where each lies among a launch's arguments.
    pub parameters: Vec<(String, Range<usize>)>,
}

impl Kernel {
    fn new(signature: &Signature, definition: Definition) -> Option<Self> {
        let mut end = 0usize;
        let place = |parameter: &syntax::Variable| {
            let alignment = parameter.alignment.or(parameter.element_size())?;
            let start = end.checked_next_multiple_of(alignment)?;
            end = start.checked_add(parameter.size()?)?;
            Some((parameter.name.to_owned(), start..end))
        };
        Some(Self {
            name: signature.name.into(),
            definition,
            parameters: Option::from_iter(signature.parameters.iter().map(place))?,
        })
    }

    pub fn parameter_bytes(&self) -> usize {
        self.parameters.last().map_or(0, |(_, place)| place.end)
    }
}

impl Library {
    pub fn new(modules: Vec<Module>) -> Result<Self> {
        let mut library = Self {
            architecture: 0,
            modules: Vec::new(),
            definitions: HashMap::new(),
            kernels: HashMap::new(),
        };
        let mut room = Vec::new();
        for (number, module) in modules.iter().enumerate() {
            let text = module.text(&mut room)?;
            for line in memchr::memmem::find_iter(text.as_bytes(), "\n.") {
                library.note(number, line + 1, &text[line + 1..]);
            }
        }
        Ok(Self { modules, ..library })
    }

    fn note(&mut self, module: usize, offset: usize, text: &str) -> Option<()> {
        if let Some(target) = text.strip_prefix(".target sm_") {
            self.architecture = target
                .split(|c: char| !c.is_numeric())
                .next()?
                .parse()
                .ok()?;
        }
        OPENINGS
            .iter()
            .find(|opening| text.starts_with(**opening))?;
        let signature = syntax::signature(text).filter(|signature| signature.body.is_some());
        let definition = Definition {
            module,
            offset,
            is_function: signature.is_some(),
        };
        let (name, directives) = match signature {
            Some(signature) if signature.directives.contains(&"entry") => {
                let kernel = Kernel::new(&signature, definition)?;
                self.kernels.insert(kernel.name.clone(), kernel);
                return Some(());
            }
            Some(function) => (function.name, function.directives),
            None => syntax::variable(text).map(|variable| (variable.name, variable.directives))?,
        };
        let is_private = !matches!(directives[0], "visible" | "weak" | "extern");
        let key = (is_private.then_some(module), name.to_owned());
        self.definitions.entry(key).or_insert(definition);
        Some(())
    }

    pub fn kernel(&self, name: &str) -> Option<&Kernel> {
        self.kernels.get(name)
    }

    /// What a name means in a module.
    pub fn find(&self, module: usize, name: &str) -> Option<Definition> {
        let find = |owner| self.definitions.get(&(owner, name.to_owned())).copied();
        find(Some(module)).or_else(|| find(None))
    }

    /// Its module's text, from the definition on.
    pub fn text<'a>(&self, definition: Definition, room: &'a mut Vec<u8>) -> Result<&'a str> {
        let text = self.modules[definition.module].text(room)?;
        text.get(definition.offset..).context("a module has shrunk")
    }
}
